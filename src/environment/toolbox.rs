//! Which tools exist, which are granted, and which a subagent gets.

use std::{borrow::Cow, sync::Arc};

use crate::{
    protocol::{
        ASK_TOOL, Code, DELEGATION_TOOLS, Result, Setup, ToolDefinition, names_tool, narrower, text,
    },
    tools::{self, Tool, ToolSource},
};

/// A tool with its definition, which is asked for once.
#[derive(Clone)]
pub struct Offered {
    pub definition: Arc<ToolDefinition>,
    pub tool: Arc<dyn Tool>,
    /// It is one of the library's, which keep their output within limits and never block.
    pub is_own: bool,
    /// What a call with these arguments does.
    pub effect: fn(&str) -> CallEffect,
}

/// What a tool call does, which decides what it may run beside.
#[derive(Clone, Copy, PartialEq)]
pub enum CallEffect {
    Reads,
    Changes,
    /// It starts, steers or stops children.
    Manages,
    /// It only waits, for children or an answer, so it can be taken up again after a crash.
    Waits,
}

impl Offered {
    pub fn own(tool: Arc<dyn Tool>) -> Self {
        Self {
            is_own: true,
            ..Self::foreign(tool)
        }
    }

    fn foreign(tool: Arc<dyn Tool>) -> Self {
        Self {
            definition: tool.definition(),
            effect: match tool.changes_things() {
                true => |_| CallEffect::Changes,
                false => |_| CallEffect::Reads,
            },
            tool,
            is_own: false,
        }
    }
}

#[derive(Clone)]
pub struct Toolbox {
    tools: Vec<Offered>,
    sources: Vec<Arc<dyn ToolSource>>,
    /// Names, and families that end in `*`.
    pub grant: Vec<String>,
}

impl Default for Toolbox {
    /// The built-in tools, none of them granted.
    fn default() -> Self {
        Self {
            tools: tools::built_in().into_iter().map(Offered::own).collect(),
            sources: Vec::new(),
            grant: Vec::new(),
        }
    }
}

impl Toolbox {
    /// Adds a tool, in place of any of the same name, and gives that name.
    pub fn add(&mut self, tool: Arc<dyn Tool>) -> String {
        let offered = Offered::foreign(tool);
        let name = offered.definition.name.clone();
        self.tools.retain(|other| other.definition.name != name);
        self.tools.push(offered);
        name
    }

    /// Adds a source, and gives the family of its tools.
    pub fn add_source(&mut self, source: Arc<dyn ToolSource>) -> String {
        let family = format!("{}*", source.prefix());
        self.sources.push(source);
        family
    }

    /// Refuses a tool that no provider would take, and a grant of one that does not exist.
    pub fn check(&self) -> Result<()> {
        let refuse = |message| Err(Code::InvalidRequest.with(message));
        for name in self.tools.iter().map(|offered| &offered.definition.name) {
            if !text::is_name(name, 64) || is_delegation(name) {
                return refuse(format!(
                    "{name:?} cannot name a tool: use 1 to 64 of A-Za-z0-9_-, and neither of {DELEGATION_TOOLS:?}"
                ));
            }
        }
        match self.unknown(&self.grant) {
            Some(name) => refuse(format!(
                "there is no tool {name:?} to grant; the tools: {}",
                self.names()
            )),
            None => Ok(()),
        }
    }

    /// The first of these names and families that stands for no tool, granted or not.
    pub fn unknown<'a>(&self, names: impl IntoIterator<Item = &'a String>) -> Option<&'a String> {
        let existing = self.existing();
        let exists = |wanted: &str| existing.iter().any(|name| narrower(wanted, name).is_some());
        (names.into_iter()).find(|name| !self.is_provided_by_runtime(name) && !exists(name))
    }

    /// Whether the runtime itself provides the tool of this name, which then needs no grant.
    pub fn is_provided_by_runtime(&self, name: &str) -> bool {
        is_delegation(name)
            || name == ASK_TOOL && self.tools.iter().all(|it| it.definition.name != name)
    }

    /// The tools that exist, for an error.
    pub fn names(&self) -> String {
        text::some_of(self.existing())
    }

    fn existing(&self) -> Vec<Cow<'_, str>> {
        let names = self
            .tools
            .iter()
            .map(|offered| offered.definition.name.as_str().into());
        names
            .chain(
                self.sources
                    .iter()
                    .map(|source| format!("{}*", source.prefix()).into()),
            )
            .collect()
    }

    /// Sets the `tools` and `withheld_tools` of `setup` by cutting `wanted` to `grant`.
    pub fn cut<'a>(
        &self,
        wanted: impl IntoIterator<Item = &'a String>,
        grant: &[String],
        setup: &mut Setup,
    ) {
        let existing = self.existing();
        let mut tools = Vec::<String>::new();
        let mut withheld = Vec::new();
        let ruled_out = |name: &str| names_tool(&setup.disallowed_tools, name);
        for want in wanted.into_iter().filter(|want| !ruled_out(want)) {
            let offered = existing.iter().filter_map(|name| narrower(want, name));
            let granted = offered
                .flat_map(|name| grant.iter().filter_map(move |grant| narrower(name, grant)));
            let mut granted = granted
                .chain(self.is_provided_by_runtime(want).then_some(want.as_str()))
                .peekable();
            if granted.peek().is_none() && want != "*" {
                withheld.push(want.clone());
            }
            for name in granted {
                if !ruled_out(name) && !tools.iter().any(|tool| tool == name) {
                    tools.push(name.into());
                }
            }
        }
        (setup.tools, setup.withheld_tools) = (tools, withheld);
    }

    /// The tools of `setup`, other than the runtime's own. This starts the sources that it needs.
    ///
    /// If `strict`, a disallowed tool that its source lacks is an error: it may be misspelt.
    pub async fn equip(&self, setup: &Setup, strict: bool) -> Result<Vec<Offered>, String> {
        let has = |offered: &Offered| {
            let name = &offered.definition.name;
            names_tool(&setup.tools, name) && !names_tool(&setup.disallowed_tools, name)
        };
        let mut tools: Vec<_> = self
            .tools
            .iter()
            .filter(|offered| has(offered))
            .cloned()
            .collect();
        for source in &self.sources {
            if setup
                .tools
                .iter()
                .any(|name| name.starts_with(source.prefix()))
            {
                let listed = source.tools().await.map_err(|error| error.to_string())?;
                let listed = Vec::from_iter(listed.into_iter().map(Offered::foreign));
                let is_unknown = |name: &&String| {
                    let names = |it: &Offered| narrower(name, &it.definition.name).is_some();
                    strict && name.starts_with(source.prefix()) && !listed.iter().any(names)
                };
                if let Some(name) = setup.disallowed_tools.iter().find(is_unknown) {
                    return Err(format!(
                        "its agent disallows the tool {name}, which its server does not have"
                    ));
                }
                tools.extend(listed.into_iter().filter(has));
            }
        }
        let is_there = |name: &&String| {
            name.ends_with('*')
                || self.is_provided_by_runtime(name)
                || tools
                    .iter()
                    .any(|offered| offered.definition.name == **name)
        };
        match setup.tools.iter().find(|name| !is_there(name)) {
            Some(missing) => Err(format!(
                "its agent lists the tool {missing}, which its server does not have"
            )),
            None => Ok(tools),
        }
    }
}

fn is_delegation(name: &str) -> bool {
    DELEGATION_TOOLS.contains(&name)
}

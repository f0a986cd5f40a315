//! Working out a generation's configuration, before its session is asked to accept it.

use std::{collections::BTreeMap, sync::Arc};

use super::{options::Signature, session::Environment};
use crate::{
    config::{self, Definitions},
    models::Model,
    protocol::{
        Agent, Bounds, Code, DELEGATION_TOOLS, OWN_AGENT, Result, Setup, Source, Strategy, Task,
        catalogue, check_prompt, notes, text,
    },
};

/// Plans against one reading of the agent files, for one parent.
pub struct Planner<'a> {
    pub env: &'a Environment,
    pub definitions: &'a Definitions,
    /// `None` for a caller outside the tree.
    pub parent: Option<Parent<'a>>,
    /// Set for continued work, and for all that it starts.
    pub ceiling: Option<&'a Arc<Bounds>>,
}

#[derive(Clone, Copy)]
pub struct Parent<'a> {
    pub setup: &'a Setup,
    pub is_main_agent: bool,
}

impl Planner<'_> {
    /// The agents that the parent may spawn. The host's override those from files.
    pub fn agents(&self) -> Vec<Arc<Agent>> {
        let defined = self
            .definitions
            .agents
            .iter()
            .filter(|(_, it)| self.is_offered(it));
        let all = defined.chain(&self.env.options.agents);
        let usable: BTreeMap<_, _> = all.filter(|(name, _)| self.may_spawn(name)).collect();
        usable.into_values().cloned().collect()
    }

    /// The list of the agents that a subagent with `setup` may spawn, if it can delegate.
    pub fn catalogue(&self, setup: &Setup) -> Option<String> {
        let below = Planner {
            parent: Some(Parent {
                setup,
                is_main_agent: false,
            }),
            ..*self
        };
        let delegates = DELEGATION_TOOLS.iter().any(|tool| setup.has_tool(tool));
        delegates.then(|| catalogue::describe(&below.agents()))
    }

    fn is_offered(&self, agent: &Agent) -> bool {
        agent.source != Source::Builtin || !self.env.options.lacks_built_in_agents
    }

    fn may_spawn(&self, name: &str) -> bool {
        let allowed = self.parent.and_then(|parent| parent.setup.agents.as_ref());
        allowed.is_none_or(|allowed| allowed.iter().any(|other| other == name))
    }

    /// The agent that `task` names, if the parent may spawn that.
    pub fn find(&self, task: &Task) -> Option<Arc<Agent>> {
        let name = task.agent.as_str();
        let defined = || {
            self.env
                .options
                .agents
                .get(name)
                .or(self.definitions.agents.get(name))
        };
        let agent = if task.flat {
            config::built_in(name)
        } else {
            defined().cloned()
        };
        let known = || agent.filter(|it| self.is_offered(it) && self.may_spawn(name));
        task.definition.clone().or_else(known)
    }

    pub fn agent(&self, task: &Task) -> Result<Arc<Agent>> {
        self.find(task).ok_or_else(|| {
            let (usable, name) = (
                catalogue::names(&self.agents()),
                text::head(&task.agent, 80),
            );
            let hint = if name == OWN_AGENT {
                ", except in a `spawn` with \"fork\": true"
            } else {
                ""
            };
            Code::UnknownAgent.with(format!(
                "you have no agent {name:?}{hint}; you can use: {usable}"
            ))
        })
    }

    /// The setup of a first generation, and its system prompt.
    pub fn first(&self, agent: &Agent, task: &Task) -> Result<(Arc<Setup>, Arc<str>)> {
        let strategy = check_task(task, agent.strategy)?;
        if self.is_from_code(agent) || task.definition.is_some() {
            self.check_names(agent)?;
        }
        let (named, parent) = (
            self.named_model(agent, task)?,
            self.parent.map(|it| it.setup),
        );
        let is_under_main = self.parent.is_some_and(|it| it.is_main_agent);
        let has_default_model =
            named.is_none() && parent.is_none_or(|it| is_under_main || it.has_default_model);
        let body = self
            .env
            .options
            .bodies
            .get(&agent.name)
            .filter(|_| self.is_from_code(agent));
        let has_own_worker = body.is_some();
        let models = &self.env.options.models;
        let model = match (named, parent.filter(|it| !it.model.is_empty())) {
            (Some(model), _) => Some(model),
            (None, Some(parent)) => Some(models.resolve(&parent.model)?),
            // A worker of the host's may do without one.
            (None, None) if has_own_worker => models.default_model().ok(),
            (None, None) => Some(models.default_model()?),
        };
        let inherited = parent
            .and_then(|parent| parent.thinking)
            .or(self.env.options.thinking);
        let mut setup = Setup {
            agent: agent.name.as_str().into(),
            model: model.map(|it| it.info().name.clone()).unwrap_or_default(),
            has_own_worker,
            function: body.and_then(|it| Some(it.as_ref()?.returns)),
            locks_model: agent.locks_model,
            thinking: task.thinking.or(agent.thinking).or(inherited),
            sampling: task.sampling.over(&agent.sampling),
            context: self.context(task, None)?,
            disallowed_tools: agent.disallowed_tools.clone(),
            cwd: task.cwd.clone(),
            skills: task.skills.as_ref().unwrap_or(&agent.skills).clone(),
            agents: match &agent.agents {
                Some(own) => Some(
                    own.iter()
                        .filter(|name| self.may_spawn(name))
                        .cloned()
                        .collect(),
                ),
                None => parent.and_then(|parent| parent.agents.clone()),
            },
            timeout_ms: task.timeout_ms,
            max_turns: task.max_turns,
            output: task.output.as_ref().or(agent.output.as_ref()).cloned(),
            output_type: task.output_type.map(|it| it.name.into()),
            worktree: agent.worktree,
            strategy,
            has_default_model,
            needs_main_agent: is_under_main && parent.is_some_and(Setup::has_own_folder),
            ..Setup::default()
        };
        self.env
            .options
            .toolbox
            .cut(&agent.tools, self.grant(), &mut setup);
        self.remember_output_type(task);
        self.check_input(&setup, task)?;
        let system = if setup.is_function() {
            Arc::default()
        } else {
            self.system(agent, &setup, task)?
        };
        Ok((self.check(setup)?, system))
    }

    /// The setup of a fork with the agent of `parent`, and its notes.
    pub fn like(&self, parent: &Setup, task: &Task) -> Result<(Arc<Setup>, Vec<String>)> {
        let mut setup = parent.clone();
        if !self.may_spawn(&parent.agent) {
            let (own, usable) = (&parent.agent, catalogue::names(&self.agents()));
            return Err(Code::UnknownAgent.with(format!(
                "you may not spawn your own agent, {own}; you can use: {usable}"
            )));
        }
        (setup.cwd, setup.worktree) = match self.parent {
            // A child works where its parent does.
            Some(_) => (task.cwd.clone(), false),
            None if parent.worktree => {
                return Err(Code::InvalidRequest
                    .with("the main agent works in a worktree: ask it to fork itself"));
            }
            None => (
                parent
                    .cwd
                    .iter()
                    .chain(&task.cwd)
                    .cloned()
                    .reduce(|above, own| above.join(own)),
                false,
            ),
        };
        setup.needs_main_agent =
            self.parent.is_some_and(|it| it.is_main_agent) && parent.has_own_folder();
        (setup.timeout_ms, setup.max_turns) = (None, None);
        self.amend(setup, task)
    }

    /// `setup` with what `task` changes, for a conversation that has begun. Its system prompt stays, so the
    /// notes tell of any instructions, skills and schema that the task adds.
    pub fn amend(&self, mut setup: Setup, task: &Task) -> Result<(Arc<Setup>, Vec<String>)> {
        setup.strategy = check_task(task, setup.strategy)?;
        setup.timeout_ms = task.timeout_ms.or(setup.timeout_ms);
        setup.max_turns = task.max_turns.or(setup.max_turns);
        setup.thinking = task.thinking.or(setup.thinking);
        setup.sampling = task.sampling.over(&setup.sampling);
        setup.context = self.context(task, Some(&setup))?;
        if let Some(model) = self.model_of_task(task, &setup.agent, setup.locks_model)? {
            (setup.model, setup.has_default_model) = (model.info().name.clone(), false);
        }
        let mut notes = Vec::from_iter(task.instructions.as_deref().map(notes::instructions));
        for name in task.skills.iter().flatten() {
            if !setup.skills.contains(name) {
                notes.push(self.skill(name)?);
                setup.skills.push(name.clone());
            }
        }
        if let Some(schema) = &task.output {
            setup.has_late_output |= setup.output.replace(schema.clone()).as_ref() != Some(schema);
            setup.output_type = task.output_type.map(|it| it.name.into());
            notes.push(notes::output_rule(schema));
            self.remember_output_type(task);
        }
        let setup = self.next(&setup)?;
        self.check_input(&setup, task)?;
        Ok((setup, notes))
    }

    /// The context of `task`, or else that of the parent that gives it. A host's task for a conversation that
    /// has begun keeps the context of the `last` setup.
    pub fn context(
        &self,
        task: &Task,
        last: Option<&Setup>,
    ) -> Result<Option<Arc<serde_json::Value>>> {
        let inherited = || self.parent.map(|it| it.setup).or(last)?.context.clone();
        Ok(task.context.clone().transpose()?.or_else(inherited))
    }

    /// That of the function of `setup`, if it has one.
    pub fn signature(&self, setup: &Setup) -> Option<Signature> {
        *self
            .env
            .options
            .bodies
            .get(&*setup.agent)
            .filter(|_| setup.is_function())?
    }

    /// Refuses a task that the function of `setup` could not take.
    fn check_input(&self, setup: &Setup, task: &Task) -> Result<()> {
        let is_only_text =
            task.attachments.is_empty() && task.history.is_empty() && task.instructions.is_none();
        let checked = self
            .signature(setup)
            .map_or(Ok(()), |it| match is_only_text {
                true => (it.check)(&task.prompt),
                false => Err(
                    "is all that a function takes: no attachment, history or instructions".into(),
                ),
            });
        checked.map_err(|why| {
            Code::InvalidRequest.with(format!("the prompt for {} {why}", setup.agent))
        })
    }

    fn remember_output_type(&self, task: &Task) {
        if let Some(output_type) = task.output_type {
            self.env
                .shared
                .output_types
                .insert(output_type.name, output_type);
        }
    }

    fn grant(&self) -> &[String] {
        self.ceiling
            .map_or(&self.env.options.toolbox.grant, |it| &it.tools)
    }

    /// Files are often written for other programs, and their mistakes are reported as problems.
    /// A mistake in the host's code is an error.
    fn is_from_code(&self, agent: &Agent) -> bool {
        (self.env.options.agents.get(&agent.name)).is_some_and(|own| std::ptr::eq(&**own, agent))
    }

    /// Refuses a name that stands for nothing, which would silently drop a tool or a guard.
    fn check_names(&self, agent: &Agent) -> Result<()> {
        let (options, own) = (&self.env.options, &agent.name);
        if let Some(name) = options
            .toolbox
            .unknown(agent.tools.iter().chain(&agent.disallowed_tools))
        {
            let tools = options.toolbox.names();
            let message = format!(
                "the agent {own} names the tool {name:?}, and there is none; the tools: {tools}"
            );
            return Err(Code::InvalidRequest.with(message));
        }
        let exists = |name: &&String| {
            let is_defined = self
                .definitions
                .agents
                .get(*name)
                .is_some_and(|it| self.is_offered(it));
            is_defined || options.agents.contains_key(*name)
        };
        match agent.agents.iter().flatten().find(|name| !exists(name)) {
            Some(name) => Err(Code::UnknownAgent.with(format!(
                "the agent {own} names the agent {name:?}, and there is none"
            ))),
            None => Ok(()),
        }
    }

    /// The setup of a follow-up: the same, within what the session has and grants now.
    pub fn next(&self, last: &Setup) -> Result<Arc<Setup>> {
        let (mut setup, options) = (last.clone(), &self.env.options);
        let body = options.bodies.get(&*last.agent);
        if last.has_own_worker && body.is_none_or(|it| it.is_some() != last.is_function()) {
            let (agent, kind) = (
                &last.agent,
                if last.is_function() {
                    "function"
                } else {
                    "worker"
                },
            );
            let message = format!(
                "the agent {agent} had a {kind} of its own, and the session has none for it"
            );
            return Err(Code::UnknownAgent.with(message));
        }
        setup.function = body
            .filter(|_| last.has_own_worker)
            .and_then(|it| Some(it.as_ref()?.returns));
        if let Some(successor) = self.alias(&last.model) {
            setup.model = options.models.resolve(successor)?.info().name.clone();
        }
        let wanted = last.tools.iter().chain(&last.withheld_tools);
        options.toolbox.cut(wanted, self.grant(), &mut setup);
        self.check(setup)
    }

    /// Refuses a model that is gone, a schema that is invalid, and a dollar limit that could not be kept.
    fn check(&self, setup: Setup) -> Result<Arc<Setup>> {
        let options = &self.env.options;
        let model = (!setup.model.is_empty())
            .then(|| options.models.resolve(&setup.model))
            .transpose()?;
        setup.sampling.check()?;
        if let Some(Err(error)) = setup.output.as_ref().map(jsonschema::validator_for) {
            return Err(Code::InvalidRequest.with(format!("the output schema is invalid: {error}")));
        }
        let limits = options.limits.unwrap_or(self.definitions.settings.runtime);
        let limits = limits.within(self.ceiling.map_or(&limits, |it| &it.limits), &[]);
        let session_limit = limits.max_session_cost_usd.and(Some("maxSessionCostUsd"));
        if let Some(limit) = limits
            .max_cost_usd
            .and(Some("maxCostUsd"))
            .or(session_limit)
            && model.is_some_and(|it| it.info().price.is_none())
        {
            return Err(Code::InvalidRequest.with(format!(
                "runtime.{limit} is set, but the price of {} is unknown: give it a `cost`, or limit tokens",
                setup.model
            )));
        }
        Ok(setup.into())
    }

    /// The model that `name` stands for, if that is an alias.
    pub fn alias(&self, name: &str) -> Option<&str> {
        let in_settings = || self.definitions.settings.model_aliases.get(name);
        Some(
            self.env
                .options
                .model_aliases
                .get(name)
                .or_else(in_settings)?,
        )
    }

    /// The model of this name or alias. `inherit` is none.
    fn model(&self, name: &str) -> Result<Option<Arc<dyn Model>>> {
        let name = self.alias(name.trim()).unwrap_or(name.trim());
        (name != "inherit")
            .then(|| self.env.options.models.resolve(name))
            .transpose()
    }

    fn model_of_task(
        &self,
        task: &Task,
        agent: &str,
        is_locked: bool,
    ) -> Result<Option<Arc<dyn Model>>> {
        match &task.model {
            Some(_) if is_locked && task.is_from_model => Err(Code::InvalidRequest
                .with(format!("the model of {agent} is fixed: leave `model` out"))),
            name => name.as_ref().map_or(Ok(None), |name| self.model(name)),
        }
    }

    fn named_model(&self, agent: &Agent, task: &Task) -> Result<Option<Arc<dyn Model>>> {
        // A file's plain word may be another program's alias; any other is a mistake to correct.
        let is_foreign = |name: &str| {
            let is_from_file = task.definition.is_none() && !self.is_from_code(agent);
            let is_known =
                || self.alias(name).is_some() || !self.env.options.models.with_id(name).is_empty();
            is_from_file && is_alias(name) && !is_known()
        };
        match agent.model.as_deref().filter(|_| task.model.is_none()) {
            Some(name) if !is_foreign(name.trim()) => self.model(name),
            _ => self.model_of_task(task, &agent.name, agent.locks_model),
        }
    }

    fn skill(&self, name: &str) -> Result<String> {
        let skill = self.definitions.skills.get(name).ok_or_else(|| {
            let (name, known) = (
                text::head(name, 80),
                text::some_of(self.definitions.skills.keys()),
            );
            Code::UnknownSkill.with(format!("there is no skill {name:?}; the skills: {known}"))
        })?;
        Ok(notes::skill(name, &skill.dir, &skill.instructions))
    }

    /// Nothing in it belongs to one run, so that siblings and follow-ups share a cached prefix.
    fn system(&self, agent: &Agent, setup: &Setup, task: &Task) -> Result<Arc<str>> {
        let mut sections = vec![agent.prompt.clone(), self.definitions.context.clone()];
        for name in &setup.skills {
            sections.push(self.skill(name)?);
        }
        sections.extend(setup.output.as_ref().map(notes::output_rule));
        sections.extend(task.instructions.clone());
        sections.extend(self.catalogue(setup));
        sections.retain(|section| !section.trim().is_empty());
        Ok(sections.join("\n\n").into())
    }
}

/// Refuses limits and a directory that cannot be kept, and gives `strategy` within the task's deadline.
fn check_task(task: &Task, mut strategy: Strategy) -> Result<Strategy> {
    strategy.deadline_ms = strategy
        .deadline_ms
        .into_iter()
        .chain(task.deadline_ms)
        .min();
    if [task.timeout_ms, strategy.deadline_ms].contains(&Some(0)) || task.max_turns == Some(0) {
        Err(Code::InvalidRequest.with("a task's time, deadline and turns must be above 0"))
    } else if task.cwd.as_ref().is_some_and(|cwd| cwd.to_str().is_none()) {
        Err(Code::InvalidRequest.with("a task's directory must be UTF-8"))
    } else {
        let instructions = task
            .instructions
            .as_deref()
            .filter(|it| !it.trim().is_empty());
        instructions
            .map(|it| check_prompt("text of the instructions", it))
            .transpose()?;
        Ok(strategy)
    }
}

/// Model ids have a provider or a version in them. Aliases, such as `sonnet`, are plain words.
fn is_alias(name: &str) -> bool {
    let word = name.split('[').next().unwrap_or(name);
    word.chars().all(|c| c.is_alphabetic() || "-_".contains(c))
}

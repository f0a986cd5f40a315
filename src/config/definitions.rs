//! Everything that the sources define, and which definition wins.

use std::{
    collections::BTreeMap,
    mem,
    path::{Path, PathBuf},
    sync::Arc,
};

use super::{
    Problem, Settings, Skill, Sources,
    agent_file::{self, AgentFile},
    built_in,
    disk::{Disk, Entries},
    skill,
};
use crate::protocol::{Agent, Source};

/// What the [`Sources`] held at one moment.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Definitions {
    /// The agents by name, with the built-in ones that no file overrides.
    pub agents: BTreeMap<String, Arc<Agent>>,
    /// The skills by name.
    pub skills: BTreeMap<String, Arc<Skill>>,
    /// The project's `AGENTS.md` or `CLAUDE.md` files, outermost first, ready to join a system
    /// prompt. Empty if there are none.
    pub context: String,
    /// The settings in force.
    pub settings: Settings,
    /// What could not be used, and why.
    pub problems: Vec<Problem>,
}

impl Default for Definitions {
    fn default() -> Self {
        let agents = built_in::NAMES.into_iter().filter_map(built_in::built_in);
        Self {
            agents: agents.map(|agent| (agent.name.clone(), agent)).collect(),
            skills: BTreeMap::new(),
            context: String::new(),
            settings: Settings::default(),
            problems: Vec::new(),
        }
    }
}

impl Definitions {
    /// Reads the sources in rising order of precedence.
    pub(super) fn read(sources: &Sources, settings: Settings, disk: &mut Disk) -> Self {
        let mut all = Self {
            settings,
            ..Self::default()
        };
        let known = &sources.known_tools;
        if let Some(folder) = &sources.agent_folder {
            all.add_agents(&folder.join("agents"), Source::User, known, disk);
            all.add_skills(&folder.join("skills"), disk);
        }
        if let Some(workspace) = sources.workspace.as_ref().and_then(|dir| disk.resolve(dir)) {
            if let Some(dir) = disk.nearest(&workspace, ".pi/agents") {
                all.add_agents(&dir, Source::Project, known, disk);
            }
            for name in [".agents/skills", ".pi/skills"] {
                if let Some(dir) = disk.nearest(&workspace, name) {
                    all.add_skills(&dir, disk);
                }
            }
            all.context = context(&workspace, disk);
            disk.project = None;
        }
        for dir in &sources.agent_dirs {
            if disk.resolve(dir).is_none() {
                disk.report(dir, "this folder of agents is missing");
            }
            all.add_agents(dir, Source::Host, known, disk);
        }
        all.problems = mem::take(&mut disk.problems);
        all
    }

    fn add_agents(&mut self, dir: &Path, source: Source, known_tools: &[String], disk: &mut Disk) {
        let mut files: Vec<(PathBuf, AgentFile)> = (disk.list(dir, Entries::Markdown).into_iter())
            .filter_map(|path| agent_file::read(&path, known_tools, disk).map(|file| (path, file)))
            .collect();
        // Among files that claim one name, the one called after it beats its copies and backups.
        files.sort_by_key(|(path, file)| path.file_stem() != Some(file.name.as_ref()));

        let mut claimed = BTreeMap::<String, PathBuf>::new();
        for (path, AgentFile { name, agent }) in files {
            if let Some(first) = claimed.get(&name) {
                let first = first.display();
                disk.report(&path, format!("not loaded: {first} is also named `{name}`"));
                continue;
            }
            match agent {
                Ok(agent) => {
                    let agent = Arc::new(Agent { source, ..agent });
                    self.agents.insert(name.clone(), agent);
                }
                Err(mut cause) => {
                    // The agent that it was meant to replace may be allowed more.
                    if self.agents.remove(&name).is_some() {
                        cause += &format!("; the `{name}` that it overrides is unavailable too");
                    }
                    disk.report(&path, format!("not loaded: {cause}"));
                }
            }
            claimed.insert(name, path);
        }
    }

    fn add_skills(&mut self, dir: &Path, disk: &mut Disk) {
        for skill in skill::read_all(dir, disk) {
            self.skills.insert(skill.name.clone(), Arc::new(skill));
        }
    }
}

fn context(workspace: &Path, disk: &mut Disk) -> String {
    let mut sections = Vec::new();
    for dir in workspace.ancestors() {
        disk.enter_project(dir);
        for path in ["AGENTS.md", "CLAUDE.md"].map(|name| dir.join(name)) {
            match disk.read_markdown(&path) {
                Ok(Some(text)) if !text.trim().is_empty() => {
                    let (path, text) = (path.display(), text.trim());
                    sections.push(format!("# Project instructions from {path}\n\n{text}"));
                    break;
                }
                Ok(_) => {}
                Err(cause) => disk.report(&path, format!("not loaded: {cause}")),
            }
        }
    }
    sections.reverse();
    sections.join("\n\n")
}

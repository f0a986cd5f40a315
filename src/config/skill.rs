//! Skills: folders with a `SKILL.md`.

use std::path::{Path, PathBuf};

use super::{
    disk::{Disk, Entries},
    front_matter::{Document, Key},
};

/// How far below a skills folder a skill may lie, so that people can group theirs.
const MAX_DEPTH: usize = 3;

/// Instructions that join the system prompt of the agents that name them.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Skill {
    /// The `name` in its front matter, else its folder's.
    pub name: String,
    /// What it is for. May be empty.
    pub description: String,
    /// Its folder, links resolved. The instructions may refer to files in it.
    pub dir: PathBuf,
    /// Its `SKILL.md` after the front matter.
    pub instructions: String,
}

/// The skills under `root`, shallowest first, each name once.
pub(super) fn read_all(root: &Path, disk: &mut Disk) -> Vec<Skill> {
    let mut skills = Vec::<Skill>::new();
    let mut groups = vec![root.to_owned()];
    for _ in 0..MAX_DEPTH {
        let folders = groups
            .drain(..)
            .flat_map(|dir| disk.list(&dir, Entries::Folders));
        for folder in folders.collect::<Vec<_>>() {
            let Some(dir) = disk.resolve(&folder).filter(|dir| dir.is_dir()) else {
                continue;
            };
            let path = folder.join("SKILL.md");
            let text = disk.read_markdown(&path).transpose();
            match text.map(|text| parse(&text?, &folder, dir)) {
                None => groups.push(folder),
                Some(Err(cause)) => disk.report(&path, format!("not loaded: {cause}")),
                Some(Ok(skill)) => match skills.iter().find(|first| first.name == skill.name) {
                    None => skills.push(skill),
                    Some(first) if first.dir == skill.dir => {}
                    Some(Skill { name, dir, .. }) => {
                        let first = dir.display();
                        disk.report(&path, format!("not loaded: {first} is also named `{name}`"));
                    }
                },
            }
        }
    }
    skills
}

fn parse(text: &str, folder: &Path, dir: PathBuf) -> Result<Skill, String> {
    let document = Document::parse(text);
    if document.is_unclosed {
        return Err("the front matter has no closing `---` line".into());
    }
    let folder_name = || {
        folder
            .file_name()
            .unwrap_or_default()
            .to_string_lossy()
            .into()
    };
    let description = document.get(Key::Description)?;
    Ok(Skill {
        name: document.name().unwrap_or_else(folder_name),
        description: description.map(|field| field.prose()).unwrap_or_default(),
        dir,
        instructions: document.body.trim().into(),
    })
}

mod agent_files;
mod live;
mod places;
mod settings;

use std::{fs, path::PathBuf, sync::Arc};

use super::{Config, Definitions, Sources};

/// A scratch folder, with the agent folder at `home`.
struct Scratch(tempfile::TempDir);

impl Scratch {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().canonicalize().unwrap().join(name)
    }

    /// The path of `name`, in a folder that exists.
    fn place(&self, name: &str) -> PathBuf {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    }

    fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.place(name), contents).unwrap();
    }

    fn agent(&self, name: &str, description: &str) {
        self.write(name, format!("---\ndescription: {description}\n---\nWork."));
    }

    fn link(&self, name: &str, target: &str) {
        std::os::unix::fs::symlink(target, self.place(name)).unwrap();
    }

    fn rename(&self, from: &str, to: &str) {
        fs::rename(self.path(from), self.place(to)).unwrap();
    }

    fn sources(&self) -> Sources {
        Sources::default().agent_folder(self.path("home"))
    }
}

fn load(sources: Sources) -> Arc<Definitions> {
    Config::load(sources).unwrap().subscribe().borrow().clone()
}

/// Whether a problem names `file` and says `text`.
fn reports(all: &Definitions, file: &str, text: &str) -> bool {
    (all.problems.iter()).any(|p| p.path.ends_with(file) && p.message.contains(text))
}

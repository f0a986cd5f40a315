//! Agent files, skills, project context and settings.
//!
//! [`Sources`] says where to look, [`Definitions`] is what was found there, and a [`Config`] keeps
//! the two in step.
//!
//! ```no_run
//! use subagent::config::{Config, Sources};
//!
//! # async fn example() -> subagent::Result<()> {
//! let config = Config::watch(Sources::default().agents("agents").set("runtime.maxDepth", "2"))?;
//! for problem in &config.current().await.problems {
//!     eprintln!("{problem}");
//! }
//! # Ok(())
//! # }
//! ```

mod agent_file;
mod built_in;
mod definitions;
mod disk;
pub(crate) mod file;
mod front_matter;
mod live;
mod settings;
mod skill;
mod sources;
mod spelling;
#[cfg(test)]
mod tests;
mod tool_list;
mod watcher;

pub(crate) use built_in::{built_in, main_agent};
pub use definitions::Definitions;
pub use disk::Problem;
pub use live::Config;
pub use settings::{DisplaySettings, Settings, WidgetMode};
pub use skill::Skill;
pub use sources::{Sources, agent_folder, expand_home};

//! The command line.

use std::path::PathBuf;

use clap::{
    Args, CommandFactory, FromArgMatches, Parser, Subcommand, ValueEnum, error::ErrorKind,
    parser::ValueSource,
};
use subagent::{Delegation, SessionId, SubagentId, Thinking};

const AFTER_HELP: &str = "\
Models:
  Set ANTHROPIC_API_KEY, OPENAI_API_KEY, GEMINI_API_KEY or OPENROUTER_API_KEY; or
  OPENAI_BASE_URL for a local server; or write models.json in the agent folder
  ($PI_AGENT_DIR, by default ~/.pi/agent). `subagent demo` needs none.

Exit status:
  0 completed, 1 another end state, 2 bad usage or configuration, 130 interrupted";

/// Runs LLM subagents as a supervision tree.
///
/// With no command, opens a chat with the main agent in the terminal.
#[derive(Parser)]
#[command(name = "subagent", version, after_help = AFTER_HELP)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Option<Command>,
    #[command(flatten)]
    pub common: Common,
}

impl Cli {
    /// Parses the command line. The session options may come before or after any command, so one
    /// that would ignore some of them hides those from its help, and refuses them.
    pub fn read() -> Self {
        let options = Common::augment_args(clap::Command::new(""));
        let unused_by = |command: &str| {
            let used: &[&str] = match command {
                "run" | "rpc" | "mcp" => return Vec::new(),
                "agents" => &["cwd", "agents", "set", "no_project"],
                "show" => &["session"],
                _ => &[],
            };
            Vec::from_iter(
                options
                    .get_arguments()
                    .filter(|it| !used.contains(&it.get_id().as_str())),
            )
        };
        let mut cli = Self::command().mut_subcommands(|command| {
            let hidden = unused_by(command.get_name()).into_iter();
            command.args(hidden.map(|option| option.clone().hide(true)))
        });
        let matches = cli.get_matches_mut();
        let is_given = |option: &&clap::Arg| {
            matches.value_source(option.get_id().as_str()) == Some(ValueSource::CommandLine)
        };
        if let Some(command) = matches.subcommand_name()
            && let Some(flag) = unused_by(command)
                .into_iter()
                .find(is_given)
                .and_then(clap::Arg::get_long)
        {
            cli.error(
                ErrorKind::UnknownArgument,
                format!("`{command}` takes no --{flag}"),
            )
            .exit();
        }
        Self::from_arg_matches(&matches).unwrap_or_else(|error| error.exit())
    }
}

#[derive(Subcommand)]
pub enum Command {
    /// Show a three-level tree at work on a scripted model, with no key and no network
    Demo(DemoArgs),
    /// Run the main agent on one task, and print its answer
    Run(RunArgs),
    /// Serve JSON-RPC 2.0 on stdin and stdout, one message a line
    Rpc(RpcArgs),
    /// Serve delegation tools over MCP on stdin and stdout
    Mcp {
        /// Which tools to offer, such as delegate,subagent
        #[arg(long, value_enum, value_delimiter = ',', default_value = "subagent")]
        tool: Vec<Tool>,
    },
    /// List the agents, where each came from, and any problems with their files
    Agents {
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
    /// List the sessions in the archive, latest first
    Sessions {
        /// Print one JSON object a line
        #[arg(long)]
        json: bool,
    },
    /// Print a session's tree, or one subagent's transcript or result
    Show(ShowArgs),
    /// Delete now the runs that the retention limits allow
    Prune,
    /// Run random trees, operations and faults, and check the invariants
    Stress(StressArgs),
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
}

#[derive(Args)]
pub struct DemoArgs {
    /// Open the terminal UI on the scripted model
    #[arg(long)]
    pub ui: bool,
}

#[derive(Args)]
pub struct RunArgs {
    /// What to do. Piped input follows it, and `-` takes that alone. With --continue it may be left out
    pub task: Option<String>,
    /// Run this agent [default: the session's last, or one with every granted tool, which may delegate]
    #[arg(long, value_name = "NAME")]
    pub agent: Option<String>,
    /// Add an image or a PDF to the task; may be repeated
    #[arg(long, value_name = "FILE", requires = "task")]
    pub attach: Vec<PathBuf>,
    /// Print one event a line; the last has `status` and `output`
    #[arg(long)]
    pub json: bool,
    /// Stop the whole tree after this much wall-clock time
    #[arg(long, value_name = "SECONDS", value_parser = clap::value_parser!(u64).range(1..))]
    pub timeout: Option<u64>,
}

#[derive(Args)]
pub struct RpcArgs {
    /// Have every question wait for the `answer` method, also where the caller cannot steer
    #[arg(long)]
    pub attended: bool,
    /// Grant these tools, and have each of their calls wait for an approval; implies --attended
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    pub approve: Vec<String>,
}

#[derive(Args)]
pub struct StressArgs {
    /// The seed of the first scenario [default: a random one]
    #[arg(long, value_name = "N")]
    pub seed: Option<u64>,
    /// How many scenarios to run
    #[arg(value_parser = clap::value_parser!(u64).range(1..), long, value_name = "N", default_value_t = 1000)]
    pub scenarios: u64,
    /// Use only this clock [default: real for one seed in eight]
    #[arg(long, value_parser = ["paused", "real"])]
    pub clock: Option<String>,
}

#[derive(Args)]
pub struct ShowArgs {
    /// The session [default: the latest]
    #[arg(id = "shown", value_name = "SESSION")]
    pub session: Option<SessionId>,
    /// Print the transcript of this subagent, or of `main`
    pub subagent: Option<SubagentId>,
    /// Print only the output: the subagent's, or else the main agent's
    #[arg(long)]
    pub result: bool,
}

#[derive(Debug, Clone, Copy, ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum Tool {
    /// One call that starts a subagent and returns its answer
    Delegate,
    /// Background work, batches, steering, follow-ups and notices
    Subagent,
    /// One flat call and two roles
    PiSubagent,
}

impl From<Tool> for Delegation {
    fn from(tool: Tool) -> Self {
        match tool {
            Tool::Delegate => Self::Delegate,
            Tool::Subagent => Self::Subagent,
            Tool::PiSubagent => Self::PiSubagent,
        }
    }
}

#[derive(Args, Default)]
#[command(next_help_heading = "Session options")]
pub struct Common {
    /// The default model: provider/id, a bare id or an alias
    #[arg(long, global = true)]
    pub model: Option<String>,
    /// The default thinking level: off, minimal, low, medium, high, xhigh or max
    #[arg(long, global = true, value_name = "LEVEL")]
    pub thinking: Option<Thinking>,
    /// The workspace [default: the current folder]
    #[arg(long, global = true, value_name = "DIR")]
    pub cwd: Option<PathBuf>,
    /// The tools to grant: all, none or a,b [default: all but bash; under mcp, the read-only ones]
    #[arg(long, global = true, value_name = "LIST", value_delimiter = ',')]
    pub tools: Option<Vec<String>>,
    /// Let file tools reach this path too; may be repeated
    #[arg(long, global = true, value_name = "PATH")]
    pub allow_path: Vec<PathBuf>,
    /// Also read agent files from this folder; may be repeated
    #[arg(long, global = true, value_name = "DIR")]
    pub agents: Vec<PathBuf>,
    /// Override a setting, such as runtime.maxConcurrentSubagents=8; may be repeated
    #[arg(long, global = true, value_name = "KEY=VALUE", value_parser = key_and_value)]
    pub set: Vec<(String, String)>,
    /// Open or create this session [default: a new one]
    #[arg(long, global = true, value_name = "ID")]
    pub session: Option<SessionId>,
    /// Carry on the interrupted work of --session
    #[arg(long = "continue", global = true)]
    pub carry_on: bool,
    /// Keep everything in memory, and write nothing
    #[arg(long, global = true, conflicts_with = "carry_on")]
    pub no_session: bool,
    /// Take no context, agents or skills from the project
    #[arg(long, global = true)]
    pub no_project: bool,
}

fn key_and_value(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text.split_once('=').ok_or("expected KEY=VALUE")?;
    Ok((key.trim().into(), value.into()))
}

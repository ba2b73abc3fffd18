//! The commands for whoever runs the system. docs/operating.md describes them.

mod change;
mod dead;
mod doctor;
mod list;
mod render;
mod setup;
mod status;

use std::path::Path;

use clap::Subcommand;
use handfast_coordinator::{ErrorKind, ResourceError};

pub use list::print_cases;
pub use render::{Advisor, Format};

use crate::exit::{Code, Failure};
use crate::resources::Resources;

#[derive(Subcommand)]
pub enum Command {
    /// Say whether all is well, and what to run next if not
    Status(status::Args),
    /// List the unfinished transactions, and what recovery will do about each
    List(Format),
    /// Show one transaction, finished or not
    Show(list::ShowArgs),
    /// Commit or roll back what recovery will not decide
    Resolve(change::ResolveArgs),
    /// Clear heuristic damage, or give up on a retired resource's branch
    Forget(change::ForgetArgs),
    /// Confirm a restored log, or give a cloned one its own id
    #[command(subcommand)]
    Log(change::LogCommand),
    /// Check each server for what atomicity rests on
    Doctor(Format),
    /// Read, replay or discard dead letters
    #[command(subcommand)]
    Dead(dead::Command),
    /// Write a configuration file to start from
    Init(Format),
    /// Create or upgrade Handfast's tables
    Migrate(setup::MigrateArgs),
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
}

pub async fn run(command: Command, config: &Path, cli: clap::Command) -> Result<(), Failure> {
    let resources = || Resources::load(config);
    let advisor = render::Advisor::new(config);
    match command {
        Command::Status(args) => status::run(args, &resources()?, &advisor).await,
        Command::List(format) => list::list(format, &resources()?, &advisor).await,
        Command::Show(args) => list::show(args, &resources()?, &advisor).await,
        Command::Resolve(args) => change::resolve(args, &resources()?).await,
        Command::Forget(args) => change::forget(args, &resources()?).await,
        Command::Log(command) => change::log(command, &resources()?).await,
        Command::Doctor(format) => doctor::run(format, &resources()?).await,
        Command::Dead(command) => dead::run(command, &resources()?).await,
        Command::Init(format) => setup::init(format, config, &advisor),
        Command::Migrate(args) => setup::migrate(args, &resources()?).await,
        Command::Completions { shell } => setup::completions(shell, cli),
    }
}

/// Fails if any server is named, since the answer may then be incomplete.
pub fn check_answered<'a>(
    silent: impl Iterator<Item = (String, &'a ResourceError)>,
) -> Result<(), Failure> {
    let mut silent = silent.peekable();
    let code = match silent.peek().map(|(_, error)| error.kind()) {
        None => return Ok(()),
        Some(ErrorKind::Setup | ErrorKind::Permanent) => Code::Usage,
        Some(_) => Code::Unavailable,
    };
    let failure = Failure::new(code, "not every server could be asked what it holds");
    Err(silent.fold(failure, |failure, (server, error)| {
        failure.note(render::one_line(format_args!("{server}: {error}")))
    }))
}

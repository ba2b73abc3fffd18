//! The `handfast` command. Each subcommand is a module with its `Args` and its `run`.

mod address;
mod chaos;
mod config;
mod demo;
mod exit;
mod metrics;
mod operator;
mod pipe;
mod receive;
mod recover;
mod relay;
mod resources;
mod send;
mod terminal;
mod worker;

use std::io::IsTerminal;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use tracing_subscriber::EnvFilter;

use crate::exit::Failure;
use crate::resources::Resources;

const DEFAULT_CONFIG: &str = "handfast.toml";
const EXIT_CODES: &str = "\
Exit codes:
  0    done
  1    failed
  2    the arguments, the configuration or a server's set-up must change
  3    a server could not be reached
  4    a transaction's outcome is unknown
  5    transactions are still in doubt
  6    a trigger is suspended
  130  interrupted";

/// Moves messages and rows in one transaction, and recovers what a crash leaves in doubt.
#[derive(Parser)]
#[command(name = "handfast", version, after_long_help = EXIT_CODES)]
struct Cli {
    /// The configuration file
    #[arg(
        long,
        global = true,
        value_name = "FILE",
        default_value = DEFAULT_CONFIG
    )]
    config: PathBuf,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Send one message a line, all or nothing
    Send(send::Args),
    /// Print one message a line, and consume each once it is printed
    Receive(receive::Args),
    /// Run a statement for each message and forward it, exactly once
    Relay(relay::Args),
    /// Resolve the transactions that dead processes left
    Recover(recover::Args),
    #[command(flatten)]
    Operator(operator::Command),
    /// Kill a worker in mid-commit on throw-away servers, and watch the recovery
    Demo,
    /// Strike throw-away servers and workers with faults, then check that nothing was lost or duplicated
    Chaos(chaos::Args),
    #[command(hide = true, name = handfast_chaos::campaign::MEMBER_COMMAND)]
    ChaosMember,
    #[command(hide = true)]
    Worker(worker::Args),
}

async fn run(cli: Cli) -> Result<(), Failure> {
    let resources = || Resources::load(&cli.config);
    match cli.command {
        Command::Send(args) => send::run(args, &resources()?).await,
        Command::Receive(args) => receive::run(args, &resources()?).await,
        Command::Relay(args) => relay::run(args, &resources()?).await,
        Command::Demo => demo::run().await,
        Command::Chaos(args) => chaos::run(args).await,
        Command::ChaosMember => Ok(handfast_chaos::campaign::serve().await?),
        Command::Worker(args) => worker::run(args, &resources()?).await,
        Command::Recover(args) => {
            recover::run(args, &resources()?, &operator::Advisor::new(&cli.config)).await
        }
        Command::Operator(command) => operator::run(command, &cli.config, Cli::command()).await,
    }
}

fn main() -> ExitCode {
    let cli = Cli::try_parse().unwrap_or_else(|error| {
        // clap quotes what it refuses, and a URL may hold a password.
        if error.use_stderr() && error.to_string().contains("://") {
            let advice =
                "URLs go in the configuration file; arguments name its resources, as in mq/in";
            Cli::command().error(error.kind(), advice).exit();
        }
        error.exit()
    });
    // sqlx's warnings about slow statements would print users' data.
    // The brokers' clients log expected answers as errors, and real ones are reported anyway.
    let filter = EnvFilter::try_from_default_env()
        .unwrap_or_else(|_| "warn,sqlx=error,lapin=off,async_nats=off".into());
    tracing_subscriber::fmt()
        .with_env_filter(filter)
        .fmt_fields(terminal::log_fields())
        .with_writer(std::io::stderr)
        .with_ansi(std::io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none())
        .with_target(false)
        .log_internal_errors(false)
        .init();
    let outcome = tokio::runtime::Runtime::new()
        .map_err(Failure::failed)
        .and_then(|runtime| {
            let outcome = runtime.block_on(run(cli));
            // A thread that is blocked on a standard stream must not keep the process alive.
            runtime.shutdown_background();
            outcome
        });
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => {
            terminal::remark(format_args!("handfast: {}", failure.message));
            ExitCode::from(failure.code as u8)
        }
    }
}

//! The forms that answers take.

use std::fmt::Display;
use std::io::{self, Write};
use std::path::Path;

use handfast_coordinator::admin::{BranchState, Case, Decision, State};
use serde::Serialize;

use crate::DEFAULT_CONFIG;
use crate::exit::Failure;
use crate::terminal::neutralize;

#[derive(Clone, Copy, clap::Args)]
pub struct Format {
    /// Print JSON instead of text
    #[arg(long)]
    pub json: bool,
}

impl Format {
    /// Prints `value` as JSON, or the lines that `describe` makes.
    pub fn print(
        self,
        value: &impl Serialize,
        describe: impl FnOnce() -> Vec<String>,
    ) -> Result<(), Failure> {
        if !self.json {
            let lines = describe().into_iter().map(|line| one_line(line) + "\n");
            return emit(&lines.collect::<String>());
        }
        let json = serde_json::to_string(value).map_err(Failure::failed)?;
        // JSON lets DEL and the C1 controls through, and terminals act on them.
        let mut safe = String::with_capacity(json.len());
        for c in json.chars() {
            if c.is_control() {
                safe += &format!("\\u{:04x}", u32::from(c));
            } else {
                safe.push(c);
            }
        }
        emit(&(safe + "\n"))
    }
}

/// Writes to standard output. A reader that has gone is no failure, but a full disk is.
pub fn emit(text: &str) -> Result<(), Failure> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(Failure::failed(format!(
            "cannot write to standard output: {error}"
        ))),
        _ => Ok(()),
    }
}

/// Text from a server or a message must not pass for a line of its own.
pub fn one_line(text: impl Display) -> String {
    neutralize(&text.to_string()).replace('\n', "\\n")
}

/// A value's name in JSON, as words.
pub fn word(value: impl Serialize) -> String {
    let name = serde_json::json!(value);
    name.as_str().unwrap_or("none").replace('_', " ")
}

pub fn age(seconds: f64) -> String {
    match seconds as u64 {
        seconds @ ..120 => format!("{seconds} s"),
        seconds @ ..7200 => format!("{} min", seconds / 60),
        seconds @ ..172_800 => format!("{} h", seconds / 3600),
        seconds => format!("{} days", seconds / 86_400),
    }
}

/// A line with a label in the margin.
pub fn field(label: &str, text: impl Display) -> String {
    format!("{label:<13} {text}")
}

/// Spells out commands for the operator to run next, with this run's configuration.
pub struct Advisor {
    program: String,
}

impl Advisor {
    pub fn new(config: &Path) -> Self {
        let mut program = "handfast".to_owned();
        if config != DEFAULT_CONFIG {
            let path = config.display().to_string().replace('\'', r"'\''");
            program += &format!(" --config '{path}'");
        }
        Self { program }
    }

    pub fn command(&self, arguments: impl Display) -> String {
        format!("{} {arguments}", self.program)
    }

    /// What moves a transaction on, if anything does but waiting.
    pub fn remedy(&self, case: &Case) -> Option<String> {
        let id = &case.id;
        let is_unseen = (case.branches.iter()).any(|branch| branch.state == BranchState::Unknown);
        let resolve = |how| self.command(format_args!("resolve {id} {how}"));
        let forget = self.command(format_args!("forget {id}"));
        Some(match case.state {
            State::Recoverable => self.command("recover"),
            State::NeedsOperator if case.decision == Some(Decision::Commit) => resolve("--commit"),
            State::NeedsOperator | State::Foreign => format!(
                "find out which way it went, then {} or --commit",
                resolve("--rollback")
            ),
            State::Damaged => format!("repair the data, then {forget}"),
            State::Waiting if is_unseen => {
                format!("bring the resource back; if it is gone for good, {forget}")
            }
            State::Waiting | State::Running | State::Finished => return None,
        })
    }
}

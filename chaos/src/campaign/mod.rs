//! The chaos campaign: real processes move money through triggers while a seeded schedule of
//! faults strikes them, their links and their servers. A checker then judges what the servers hold.

mod bank;
mod bug;
mod checker;
mod cluster;
mod crew;
mod driver;
mod history;
mod member;
mod observer;
mod report;
mod schedule;
mod strike;
mod timeline;
mod wire;

use std::path::PathBuf;
use std::time::Duration;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

pub use bug::Bug;
pub use checker::{Breach, Findings};
pub use cluster::{BrokerKind, DatabaseKind};
pub use member::serve;
pub use report::Report;

/// The subcommand with which a campaign starts its program. The program must then call [`serve`].
pub const MEMBER_COMMAND: &str = "chaos-member";

/// A third of the default, so that more takeovers fit in a run.
const LEASE: Duration = Duration::from_secs(1);

/// When a message leaves the broker.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
pub enum Mode {
    /// In the handler's transaction
    Xa,
    /// After the handler has committed, which lets duplicates through
    AutoAck,
}

impl Mode {
    fn batch(self) -> usize {
        match self {
            Self::Xa => 200,
            Self::AutoAck => 1,
        }
    }
}

/// One run, on one broker and one database. It strikes only servers that it has started.
#[derive(Clone, Debug)]
pub struct Campaign {
    /// The `handfast` binary.
    pub program: PathBuf,
    /// Where the timeline goes, and the evidence of a failure.
    pub folder: PathBuf,
    /// Whether the evidence is kept even if the run passes.
    pub keeps_evidence: bool,
    /// The broker.
    pub broker: BrokerKind,
    /// The database.
    pub database: DatabaseKind,
    /// When messages are acknowledged.
    pub mode: Mode,
    /// A bug to plant, to show that the checker catches it.
    pub bug: Option<Bug>,
    /// Chooses the transfers and the schedule.
    pub seed: u64,
    /// Faults go on for at least this long.
    pub duration: Duration,
    /// They also go on until this many messages have been handled.
    pub messages: u64,
    /// They also go on until this many have fired.
    pub faults: u64,
}

impl Campaign {
    /// Runs the campaign. An error means that it could not be carried out; what it found is in the
    /// report. Dropping the future stops every server and process.
    pub async fn run(&self) -> crate::Result<Report> {
        Box::pin(driver::run(self)).await
    }

    /// The command that repeats the schedule.
    pub fn command(&self) -> String {
        let mut command = format!(
            "handfast chaos --broker {} --db {} --seed {} --duration {}",
            name_of(self.broker),
            name_of(self.database),
            self.seed,
            humantime::format_duration(self.duration)
                .to_string()
                .replace(' ', "")
        );
        let options = [
            (
                "messages",
                (self.messages > 0).then(|| self.messages.to_string()),
            ),
            ("faults", (self.faults > 0).then(|| self.faults.to_string())),
            ("mode", (self.mode != Mode::Xa).then(|| name_of(self.mode))),
            ("plant", self.bug.map(name_of)),
        ];
        for (option, value) in options {
            command.extend(value.map(|value| format!(" --{option} {value}")));
        }
        command
    }
}

/// How a choice is spelled on the command line.
pub fn name_of(choice: impl ValueEnum) -> String {
    let value = choice.to_possible_value();
    value
        .map(|value| value.get_name().to_owned())
        .unwrap_or_default()
}

//! `handfast dead`.

use std::time::UNIX_EPOCH;

use clap::Subcommand;
use handfast_coordinator::Error;
use handfast_participants::{Destination, Source};
use handfast_triggers::{DeadLetter, DeadQueue, Disposal, Outbox, Selection};
use serde_json::{Value, json};

use super::change::confirm;
use super::render::{Format, age, field};
use crate::address::Address;
use crate::exit::Failure;
use crate::receive::line;
use crate::resources::Resources;
use crate::terminal::spinner;

#[derive(Subcommand)]
pub enum Command {
    /// List the oldest letters, with their faults
    List {
        #[command(flatten)]
        queue: Queue,
        /// How many at most
        #[arg(long, value_name = "N", default_value_t = 100)]
        limit: u32,
    },
    /// Show one letter in full
    Show {
        #[command(flatten)]
        queue: Queue,
        /// Its message id, or an unambiguous prefix of it
        id: String,
    },
    /// Move letters back to the queue that they came from, exactly once
    Replay {
        #[command(flatten)]
        letters: Letters,
        /// Send them here instead, on the same broker: QUEUE or topic:NAME
        #[arg(long, value_name = "DESTINATION")]
        to: Option<Destination>,
    },
    /// Delete letters
    Discard {
        #[command(flatten)]
        letters: Letters,
        /// Do not ask
        #[arg(long, short)]
        yes: bool,
    },
}

#[derive(clap::Args)]
pub struct Queue {
    /// Where they came from: RESOURCE/QUEUE or RESOURCE/topic:NAME:SUBSCRIPTION
    from: Address<Source>,
    #[command(flatten)]
    format: Format,
}

#[derive(clap::Args)]
pub struct Letters {
    #[command(flatten)]
    queue: Queue,
    /// Their message ids, or unambiguous prefixes of them
    #[arg(value_name = "ID", required_unless_present = "all")]
    ids: Vec<String>,
    /// Every letter
    #[arg(long, conflicts_with = "ids")]
    all: bool,
}

impl Queue {
    fn open(&self, resources: &Resources) -> Result<DeadQueue, Failure> {
        Ok(DeadQueue::of(
            resources.broker(&self.from.resource)?,
            &self.from.place,
        ))
    }

    /// An outbox's letters are beside the log, where only a coordinator reaches them.
    async fn read(
        &self,
        resources: &Resources,
        reading: impl Future<Output = Result<Vec<DeadLetter>, Error>>,
    ) -> Result<Vec<DeadLetter>, Failure> {
        let outbox = Outbox::queue_for(&self.from.resource);
        if self.from.place.to_string().starts_with(&outbox) {
            return resources.coordinate(async |_| Ok(reading.await?)).await;
        }
        Ok(reading.await?)
    }
}

pub async fn run(command: Command, resources: &Resources) -> Result<(), Failure> {
    match command {
        Command::List { queue, limit } => {
            let (dead, limit) = (queue.open(resources)?, limit as usize);
            let letters = queue.read(resources, dead.list(limit)).await?;
            let summaries: Vec<_> = letters.iter().map(summary).collect();
            queue.format.print(&summaries, || {
                let more = if letters.len() == limit {
                    "; --limit shows more"
                } else {
                    ""
                };
                let count = format!(
                    "letters listed from {}: {}{more}",
                    dead.name(),
                    letters.len()
                );
                letters.iter().map(headline).chain([count]).collect()
            })
        }
        Command::Show { queue, id } => {
            let dead = queue.open(resources)?;
            let letters = queue.read(resources, dead.find(&[id])).await?;
            letters
                .iter()
                .try_for_each(|letter| show(letter, queue.format))
        }
        Command::Replay { letters, to } => {
            dispose(letters, Disposal::Replay(to), true, resources).await
        }
        Command::Discard { letters, yes } => {
            dispose(letters, Disposal::Discard, yes, resources).await
        }
    }
}

async fn dispose(
    letters: Letters,
    disposal: Disposal,
    yes: bool,
    resources: &Resources,
) -> Result<(), Failure> {
    let dead = letters.queue.open(resources)?;
    let (selection, doomed) = if letters.all {
        (
            Selection::All,
            vec![format!("every letter in {}", dead.name())],
        )
    } else {
        let found = letters
            .queue
            .read(resources, dead.find(&letters.ids))
            .await?;
        let ids = found.iter().filter_map(|letter| letter.message.id.clone());
        (
            Selection::Ids(ids.collect()),
            found.iter().map(headline).collect(),
        )
    };
    if !yes {
        let warn = |what| format!("deletes for good: {what}");
        confirm(&doomed.iter().map(warn).collect::<Vec<_>>())?;
    }
    let verb = match disposal {
        Disposal::Replay(_) => "replayed",
        Disposal::Discard => "discarded",
    };
    let (working, mut count) = (spinner(verb), 0);
    let progress = |more| {
        count += more;
        working.set_message(format!("{verb} {count}"));
    };
    let disposed = resources.coordinate(async |coordinator| {
        Ok(dead
            .dispose(coordinator, &selection, &disposal, progress)
            .await?)
    });
    let disposed = disposed.await;
    drop(working);
    let report = format!("letters {verb}: {count}");
    disposed.map_err(|failure| failure.note(format!("{report} before that")))?;
    (letters.queue.format).print(&json!({ verb: count }), || vec![report])
}

fn fault(letter: &DeadLetter) -> String {
    match (&letter.fault_type, &letter.fault_message) {
        (Some(kind), Some(message)) => format!("{kind}: {message}"),
        _ => "no fault is recorded".into(),
    }
}

fn headline(letter: &DeadLetter) -> String {
    let id = letter.message.id.as_deref().unwrap_or("(no id)");
    let since = (letter.failed_at).map(|at| at.elapsed().unwrap_or_default().as_secs_f64());
    let since = since.map(|seconds| format!("{} ago  ", age(seconds)));
    format!("{id}  {}{}", since.unwrap_or_default(), fault(letter))
}

fn summary(letter: &DeadLetter) -> Value {
    let failed_at = (letter.failed_at).and_then(|at| at.duration_since(UNIX_EPOCH).ok());
    json!({
        "id": letter.message.id,
        "trigger": letter.trigger,
        "source": letter.source.as_ref().map(Source::to_string),
        "fault_type": letter.fault_type,
        "fault_message": letter.fault_message,
        "attempts": letter.attempts,
        "failed_at_unix_seconds": failed_at.map(|since| since.as_secs_f64()),
    })
}

fn show(letter: &DeadLetter, format: Format) -> Result<(), Failure> {
    let (message, mut all) = (&letter.message, summary(letter));
    let body = line(&message.body, false);
    all["stack_trace"] = json!(letter.stack_trace);
    all["correlation_id"] = json!(message.correlation_id);
    all["group"] = json!(message.group);
    all["envelope"] = json!(message.envelope);
    all["properties"] = json!(message.properties);
    all["body"] = json!(message.body.as_text().unwrap_or(&body));
    format.print(&all, || {
        let mut lines = vec![headline(letter)];
        for key in [
            "trigger",
            "source",
            "attempts",
            "correlation_id",
            "group",
            "envelope",
            "properties",
        ] {
            let label = format!("  {}", key.trim_end_matches("_id"));
            match &all[key] {
                Value::Null => {}
                Value::String(text) => lines.push(field(&label, text)),
                other => lines.push(field(&label, other)),
            }
        }
        let frames = letter.stack_trace.iter().flat_map(|trace| trace.lines());
        lines.extend(frames.map(|frame| field("  trace", frame)));
        lines.push(field("  body", &body));
        lines
    })
}

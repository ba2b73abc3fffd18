//! `handfast relay`.

use std::pin::pin;
use std::time::Duration;

use handfast_participants::{Destination, MAX_BATCH, Source};
use handfast_triggers::{Counts, DeadLetter, MAX_CONCURRENCY, Relay, RelayDatabase, Trigger};

use crate::address::Address;
use crate::exit::{Code, Failure};
use crate::resources::{Database, Resources};
use crate::terminal::{interruption, remark};

/// How long the transactions in flight get to finish after a signal.
const SHUTDOWN_DEADLINE: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("work").args(["sql", "to"]).multiple(true).required(true))]
pub struct Args {
    /// Where from: RESOURCE/QUEUE or RESOURCE/topic:NAME:SUBSCRIPTION
    from: Address<Source>,
    /// The database that runs the statement
    #[arg(long, value_name = "RESOURCE", requires = "sql")]
    db: Option<String>,
    /// One statement, run for each message with the body as text: $1 on Postgres, ? on MySQL
    #[arg(
        long,
        value_name = "STATEMENT",
        requires = "db",
        allow_hyphen_values = true
    )]
    sql: Option<String>,
    /// Where to forward each message: RESOURCE/QUEUE or RESOURCE/topic:NAME
    #[arg(long)]
    to: Option<Address<Destination>>,
    /// How many transactions run at once; with more than one, order holds only within a group
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = up_to(MAX_CONCURRENCY))]
    workers: usize,
    /// How many waiting messages may share a transaction
    #[arg(long, value_name = "N", default_value_t = 64, value_parser = up_to(MAX_BATCH))]
    batch: usize,
    /// Exit once the queue is drained, instead of waiting for more
    #[arg(long)]
    until_empty: bool,
    #[command(flatten)]
    exporter: crate::metrics::Exporter,
}

fn up_to(most: usize) -> clap::builder::RangedU64ValueParser<usize> {
    (1..=most as u64).into()
}

pub async fn run(args: Args, resources: &Resources) -> Result<(), Failure> {
    args.exporter.start()?;
    let (from, mut relay) = (&args.from, Relay::default());
    if let (Some(name), Some(statement)) = (&args.db, &args.sql) {
        let database = match resources.database(name)?.clone() {
            Database::Postgres(database) => RelayDatabase::Postgres(database),
            Database::MySql(database) => RelayDatabase::MySql(database),
        };
        relay = relay.sql(database, statement);
    }
    if let Some(to) = &args.to {
        if to.resource == from.resource && to.place == from.place.destination() {
            return Err(Failure::usage(format!("{to} would feed itself for ever")));
        }
        relay = relay.to(resources.broker(&to.resource)?, &to.place);
    }
    let mut trigger = Trigger::new("relay")
        .from(resources.broker(&from.resource)?, &from.place)
        .concurrency(args.workers)
        .batch(args.batch);
    if args.until_empty {
        trigger = trigger.until_empty();
    }

    let mut interrupted = pin!(interruption()?);
    let relaying = resources.coordinate(async |coordinator| {
        let running = tokio::select! {
            running = relay.start(coordinator, trigger) => running?,
            () = &mut interrupted => return Ok(false),
        };
        let (outcome, is_drained) = tokio::select! {
            outcome = running.wait() => (outcome, true),
            () = &mut interrupted => (running.shutdown(SHUTDOWN_DEADLINE).await, false),
        };
        summarize(running.counts(), from);
        outcome.map(|_| is_drained).map_err(|error| {
            Failure::from(error).note(format!("what was not relayed is still in {from}"))
        })
    });
    // Without an end of its own, a signal is how the command is meant to stop.
    if relaying.await? || !args.until_empty {
        return Ok(());
    }
    let message = "interrupted before the queue was drained";
    Err(Failure::new(Code::Interrupted, message))
}

fn summarize(counts: Counts, from: &Address<Source>) {
    remark(format_args!("messages relayed: {}", counts.handled));
    if counts.dead_lettered > 0 {
        remark(format_args!(
            "warning: messages dead-lettered to {}/{}: {}",
            from.resource,
            DeadLetter::queue_for(&from.place),
            counts.dead_lettered
        ));
    }
}

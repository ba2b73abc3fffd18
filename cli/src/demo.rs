//! `handfast demo`.

use std::time::{Duration, Instant};

use handfast_chaos::orders::{BROKER, DATABASE, Layout, Orders};
use handfast_chaos::servers::Postgres;
use handfast_chaos::steps::{Call, Moment, Step};
use handfast_chaos::{Result, Worker};
use indicatif::{ProgressBar, ProgressStyle};

use crate::exit::{Code, Failure};
use crate::terminal::{interruption, say};

const ORDERS: usize = 3000;
const BEFORE_EACH_KILL: usize = 100;
const WORKERS: usize = 4;

pub async fn run() -> Result<(), Failure> {
    let interrupted = interruption()?;
    // Dropping the demo's future is what stops its servers and removes their folders.
    tokio::select! {
        outcome = demo() => outcome,
        () = interrupted => Err(Failure::new(Code::Interrupted, "interrupted; the demo's servers are gone")),
    }
}

async fn demo() -> Result<(), Failure> {
    let program = std::env::current_exe().map_err(Failure::failed)?;
    say(
        "Starting two throw-away Postgres servers: one for the queues and the log, one for the rows.",
    );
    let (queues, rows) = tokio::try_join!(Postgres::start(), Postgres::start())?;
    let layout = Layout {
        log: queues.fresh_database().await?,
        broker: queues.url(),
        database: Some(rows.url()),
    };
    let orders = Orders::place(&program, &layout, ORDERS).await?;
    say(format_args!(
        "Queued {ORDERS} orders. For each, a worker takes the message, inserts a row and sends\n\
         a message on, in one two-phase commit over both servers."
    ));

    let prepared = Step::new(Moment::After, Call::Prepare, BROKER);
    crash(&orders, &prepared, "before the decision is logged").await?;
    let decided = Step::new(Moment::Before, Call::Commit, DATABASE);
    crash(&orders, &decided, "after the decision is logged").await?;

    say(format_args!("\n{WORKERS} workers relay the rest."));
    let mut workers = (0..WORKERS)
        .map(|_| orders.relay(&[]))
        .collect::<Result<Vec<_>>>()?;
    // The second kill's order was committed by recovery.
    let rest = ORDERS - 2 * BEFORE_EACH_KILL - 1;
    show_progress(&mut workers, rest).await?;

    let (left, tally) = (orders.prepared().await?.len(), orders.tally().await?);
    say("\nCounted from the table and the queue:");
    for (label, count) in [
        ("sent", tally.sent),
        ("stored", tally.stored),
        ("forwarded", tally.forwarded),
        ("lost", tally.lost),
        ("duplicated", tally.duplicated),
        ("in doubt", left),
    ] {
        say(format_args!("  {label:<10} {count:>5}"));
    }
    match tally.lost + tally.duplicated + left {
        0 => Ok(()),
        _ => Err(Failure::failed(
            "the counts are wrong, which is a bug in Handfast",
        )),
    }
}

/// Kills a worker at `step`, and shows what it leaves and what recovery makes of that.
async fn crash(orders: &Orders, step: &Step, when: &str) -> Result<()> {
    let (step, skip) = (step.to_string(), BEFORE_EACH_KILL.to_string());
    let mut worker = orders.relay(&["--pause-at", &step, "--skip", &skip])?;
    worker.says("paused").await?;
    let (id, relayed) = (
        worker.id().unwrap_or_default(),
        worker.lines("committed").len(),
    );
    worker.kill().await?;
    let killed_at = Instant::now();
    say(format_args!(
        "\nWorker {id} relayed {relayed} orders. SIGKILL between prepare and commit, {when}."
    ));
    for xid in orders.prepared().await? {
        say(format_args!("  in doubt: {xid}"));
    }
    say("  $ handfast recover");
    let mut recover = orders.run(["recover"])?;
    recover.succeeds().await?;
    for line in recover.lines("") {
        say(format_args!("  {line}"));
    }
    say(format_args!(
        "  ({:.1?} after the kill)",
        killed_at.elapsed()
    ));
    Ok(())
}

/// Waits for the workers. A terminal gets a bar, and anything else a line now and then.
async fn show_progress(workers: &mut [Worker], total: usize) -> Result<()> {
    let style = ProgressStyle::with_template("  {bar:40} {pos}/{len}");
    let bar = ProgressBar::new(total as u64)
        .with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()));
    let mut fifths_shown = 0;
    while workers.iter().any(|worker| !worker.has_ended()) {
        tokio::time::sleep(Duration::from_millis(100)).await;
        let done: usize = workers
            .iter()
            .map(|worker| worker.lines("committed").len())
            .sum();
        bar.set_position(done as u64);
        if bar.is_hidden() && done * 5 / total > fifths_shown {
            fifths_shown = done * 5 / total;
            say(format_args!("  {done}/{total}"));
        }
    }
    bar.finish();
    for worker in workers {
        worker.succeeds().await?;
    }
    Ok(())
}

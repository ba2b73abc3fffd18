//! `handfast receive`.

use std::io::{self, IsTerminal};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use handfast_participants::{Body, Consumer, Delivery, Source};

use crate::address::Address;
use crate::exit::{Code, Failure};
use crate::pipe::Output;
use crate::resources::Resources;
use crate::terminal::{interruption, neutralize};

/// The most lines that a kill can cause to be printed twice.
const BATCH: usize = 100;
const POLL: Duration = Duration::from_millis(100);
/// How long a write that is under way gets to finish after an interruption.
const LAST_WRITE: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
pub struct Args {
    /// Where from: RESOURCE/QUEUE or RESOURCE/topic:NAME:SUBSCRIPTION
    from: Address<Source>,
    /// Exit once the queue is drained, instead of waiting for more
    #[arg(long)]
    until_empty: bool,
    #[command(flatten)]
    exporter: crate::metrics::Exporter,
}

pub async fn run(args: Args, resources: &Resources) -> Result<(), Failure> {
    args.exporter.start()?;
    let broker = resources.broker(&args.from.resource)?;
    let output = Arc::new(Output::stdout().map_err(unwritable)?);
    // The coordinator is there to recover messages that a dead process holds.
    let receiving = resources.coordinate(async |_| {
        let mut consumer = broker.consume(args.from.place).await?;
        let mut interrupted = pin!(interruption()?);
        loop {
            let batch = tokio::select! {
                biased;
                () = &mut interrupted => return Err(stopped()),
                batch = consumer.receive_batch(BATCH, POLL) => batch?,
            };
            if !batch.is_empty() {
                print_and_consume(&mut consumer, batch, &output, interrupted.as_mut()).await?;
            } else if args.until_empty && consumer.is_drained().await? {
                return Ok(());
            }
        }
    });
    match receiving.await {
        // Without an end of its own, a signal is how the command is meant to stop.
        Err(failure) if failure.code == Code::Interrupted && !args.until_empty => Ok(()),
        outcome => outcome,
    }
}

/// How far the printing thread has come, and whether it should go on.
#[derive(Default)]
struct Progress {
    printed: AtomicUsize,
    stop: AtomicBool,
}

async fn print_and_consume(
    consumer: &mut Consumer,
    mut batch: Vec<Delivery>,
    output: &Arc<Output>,
    interrupted: Pin<&mut impl Future<Output = ()>>,
) -> Result<(), Failure> {
    let is_terminal = io::stdout().is_terminal();
    let lines: Vec<_> = batch
        .iter()
        .map(|delivery| line(&delivery.body, is_terminal))
        .collect();
    let progress = Arc::new(Progress::default());
    let mut printing = tokio::task::spawn_blocking({
        let (output, progress) = (output.clone(), progress.clone());
        move || {
            for line in lines
                .iter()
                .take_while(|_| !progress.stop.load(Ordering::Relaxed))
            {
                output.write_line(line)?;
                progress.printed.fetch_add(1, Ordering::Relaxed);
            }
            Ok(())
        }
    });
    let outcome = tokio::select! {
        printed = &mut printing => printed.unwrap_or_else(|error| Err(io::Error::other(error))).map_err(unwritable),
        () = interrupted => {
            progress.stop.store(true, Ordering::Relaxed);
            let _ = tokio::time::timeout(LAST_WRITE, printing).await;
            Err(stopped())
        }
    };
    batch
        .drain(progress.printed.load(Ordering::Relaxed)..)
        .for_each(Delivery::put_back);
    if !batch.is_empty() {
        consumer.acknowledge(&batch).await.map_err(|error| {
            let count = batch.len();
            Failure::from(error).note(format!("the last {count} lines may be delivered again"))
        })?;
    }
    outcome
}

/// A body as one line, from which it can be restored: printing it is the end of the message.
pub fn line(body: &Body, is_terminal: bool) -> String {
    let line = match (body, body.as_text()) {
        (_, Some(text)) if text.contains(['\n', '\r']) => serde_json::json!(text).to_string(),
        (_, Some(text)) => text.to_owned(),
        (Body::Map(entries), _) => serde_json::json!(entries).to_string(),
        (Body::Bytes(data) | Body::Opaque { data, .. }, _) => {
            format!("base64:{}", BASE64_STANDARD.encode(data))
        }
        (Body::Empty | Body::Text(_), None) => String::new(),
    };
    if is_terminal { neutralize(&line) } else { line }
}

fn stopped() -> Failure {
    Failure::new(
        Code::Interrupted,
        "interrupted before the queue was drained",
    )
}

fn unwritable(error: io::Error) -> Failure {
    Failure::failed(format!(
        "cannot write to standard output: {error}; what was not printed is still in the queue"
    ))
}

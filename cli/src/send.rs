//! `handfast send`.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek};
use std::path::{Path, PathBuf};
use std::time::Duration;

use handfast_coordinator::{Error, Options, Transaction};
use handfast_participants::{Broker, Destination, MAX_BODY_BYTES, Message};

use crate::address::Address;
use crate::exit::{Code, Failure};
use crate::resources::Resources;
use crate::terminal::{interruption, remark};

/// Input that is not a file is copied to disk first, so an endless one must be stopped.
const MAX_STREAM_BYTES: u64 = 16 << 30;
const BASE_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_TIMEOUT: Duration = Duration::from_secs(7 * 24 * 3600);
const NOTHING_SENT: &str = "nothing was sent";

#[derive(clap::Args)]
pub struct Args {
    /// Where to: RESOURCE/QUEUE or RESOURCE/topic:NAME
    to: Address<Destination>,
    /// UTF-8 text; blank lines are skipped [default: standard input]
    file: Option<PathBuf>,
}

pub async fn run(args: Args, resources: &Resources) -> Result<(), Failure> {
    let broker = resources.broker(&args.to.resource)?;
    let path = args.file.as_deref().filter(|&path| path != "-");
    let unreadable = |error| {
        let name = path.unwrap_or(Path::new("standard input")).display();
        Failure::failed(format!("cannot read {name}: {error}")).note(NOTHING_SENT)
    };
    let sent = resources.coordinate(async |coordinator| {
        let input = whole_input(path).map_err(unreadable)?;
        // A second for each kilobyte is far slower than any broker.
        let allowance = Duration::from_millis(input.metadata().map_err(unreadable)?.len());
        let timeout = MAX_TIMEOUT.min(BASE_TIMEOUT + allowance);
        let interrupted = interruption()?;
        let transaction = coordinator.begin_with(&Options::default().timeout(timeout))?;
        let sent = tokio::select! {
            sent = send_lines(&transaction, broker, &args.to.place, input) => sent,
            () = interrupted => Err(Failure::new(Code::Interrupted, "interrupted")),
        };
        let sent = sent.map_err(|failure| failure.note(NOTHING_SENT))?;
        match transaction.commit().await {
            Ok(()) => {
                // Failing here would invite a second send.
                if let Err(error) = broker.flush().await {
                    remark(format_args!(
                        "warning: {error}; the messages are stored, and any running process or \
                         `handfast recover` forwards them"
                    ));
                }
                Ok(sent)
            }
            Err(error @ Error::Unknown { .. }) => Err(Failure::from(error).note(
                "either every line was sent or none was; find out which before sending again",
            )),
            Err(error) => Err(Failure::from(error).note(NOTHING_SENT)),
        }
    });
    let sent = sent.await?;
    let noun = if sent == 1 { "message" } else { "messages" };
    remark(format_args!("sent {sent} {noun} to {}", args.to));
    Ok(())
}

/// The input as a file, so that no transaction is open while a slow writer takes its time.
fn whole_input(path: Option<&Path>) -> io::Result<File> {
    let stream: Box<dyn Read> = match path.map(File::open).transpose()? {
        Some(file) if file.metadata()?.is_file() => return Ok(file),
        Some(pipe) => Box::new(pipe),
        None => Box::new(io::stdin()),
    };
    let mut copy = tempfile::tempfile()?;
    if io::copy(&mut stream.take(MAX_STREAM_BYTES + 1), &mut copy)? > MAX_STREAM_BYTES {
        return Err(io::Error::other("it is longer than 16 GiB"));
    }
    copy.rewind()?;
    Ok(copy)
}

async fn send_lines(
    transaction: &Transaction,
    broker: &Broker,
    to: &Destination,
    input: File,
) -> Result<u64, Failure> {
    let messaging = transaction.enlist(broker).await?;
    let mut input = BufReader::new(input);
    let mut sent = 0;
    for number in 1u64.. {
        let line = read_line(&mut input);
        let line = line.map_err(|error| Failure::failed(format!("line {number}: {error}")))?;
        let Some(line) = line else { break };
        if !line.trim().is_empty() {
            messaging.send(to.clone(), Message::text(line)).await?;
            sent += 1;
        }
    }
    Ok(sent)
}

/// The next line, without its ending. Any line may start with a BOM, where files were joined.
fn read_line(input: &mut impl BufRead) -> io::Result<Option<String>> {
    let mut bytes = Vec::new();
    let limit = MAX_BODY_BYTES + "\u{feff}\r\n".len() + 1;
    if input.take(limit as u64).read_until(b'\n', &mut bytes)? == 0 {
        return Ok(None);
    }
    let mut line = bytes.as_slice();
    line = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line);
    line = line.strip_suffix(b"\n").unwrap_or(line);
    line = line.strip_suffix(b"\r").unwrap_or(line);
    if line.len() > MAX_BODY_BYTES {
        let limit = MAX_BODY_BYTES >> 20;
        return Err(io::Error::other(format!("longer than {limit} MiB")));
    }
    let line = str::from_utf8(line).map_err(|_| io::Error::other("not valid UTF-8"))?;
    Ok(Some(line.to_owned()))
}

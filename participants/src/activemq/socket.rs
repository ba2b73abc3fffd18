//! The task that moves a connection's bytes and keeps it alive.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use bytes::BytesMut;
use handfast_coordinator::ResourceError;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::sleep;
use tokio_rustls::rustls;
use tokio_util::task::AbortOnDropHandle;

use super::connection::Shared;
use super::failure::unsendable;
use super::openwire::{CodecError, Incoming, decode, split_frame};
use super::settings::{Host, Settings};

/// How long the broker has to hang up after our goodbye.
pub(super) const GOODBYE_TIMEOUT: Duration = Duration::from_secs(3);
const READ_SIZE: usize = 16 << 10;
/// A keep-alive goes out this many times in the period of silence that ends a connection.
const BEATS: u32 = 3;

pub(super) type Writer = Box<dyn AsyncWrite + Send + Unpin>;

pub(super) struct Reader {
    stream: Box<dyn AsyncRead + Send + Unpin>,
    buffer: BytesMut,
    pub max_frame: usize,
}

pub(super) async fn open(host: &Host, settings: &Settings) -> io::Result<(Reader, Writer)> {
    let tcp = TcpStream::connect((&*host.name, host.port)).await?;
    tcp.set_nodelay(true)?;
    let (stream, writer): (Box<dyn AsyncRead + Send + Unpin>, Writer) = match &settings.tls {
        None => {
            let (reader, writer) = tcp.into_split();
            (Box::new(reader), Box::new(writer))
        }
        Some(connector) => {
            let name = host.name.clone().try_into().map_err(io::Error::other)?;
            let (reader, writer) = tokio::io::split(connector.connect(name, tcp).await?);
            (Box::new(reader), Box::new(writer))
        }
    };
    let reader = Reader {
        stream,
        buffer: BytesMut::new(),
        max_frame: settings.max_frame,
    };
    Ok((reader, writer))
}

pub(super) fn io_error(error: io::Error) -> ResourceError {
    match error
        .get_ref()
        .is_some_and(|cause| cause.is::<rustls::Error>())
    {
        true => ResourceError::setup(format!("TLS failed: {error}")),
        false => ResourceError::unavailable(format!("the connection failed: {error}")),
    }
}

pub(super) async fn write(writer: &mut Writer, bytes: &[u8]) -> Result<(), ResourceError> {
    writer.write_all(bytes).await.map_err(io_error)?;
    writer.flush().await.map_err(io_error)
}

impl Reader {
    /// Reads the next frame, and calls `heard` whenever bytes arrive.
    pub async fn next(&mut self, heard: impl Fn()) -> Result<Incoming, ResourceError> {
        loop {
            if let Some(frame) =
                split_frame(&mut self.buffer, self.max_frame).map_err(unreadable)?
            {
                if frame.len() > 64 * READ_SIZE {
                    // The rest of the buffer would keep the large frame's memory.
                    self.buffer = BytesMut::from(&self.buffer[..]);
                }
                return decode(frame).map_err(unreadable);
            }
            if self.buffer.capacity() - self.buffer.len() < READ_SIZE / 4 {
                self.buffer.reserve(READ_SIZE);
            }
            if self
                .stream
                .read_buf(&mut self.buffer)
                .await
                .map_err(io_error)?
                == 0
            {
                return Err(ResourceError::unavailable(
                    "the broker closed the connection",
                ));
            }
            heard();
        }
    }
}

fn unreadable(error: CodecError) -> ResourceError {
    ResourceError::setup(match error {
        CodecError::TooLarge { .. } => format!("{error}, which max_frame_size sets"),
        _ => format!("cannot read what the broker sent: {error}"),
    })
}

/// Serves a connection until it fails or is dropped. `silence` is the longest that either end may
/// say nothing.
pub(super) fn spawn(shared: Arc<Shared>, reader: Reader, silence: Duration) {
    /// Fails the connection even if the runtime drops the task.
    struct Ending(Arc<Shared>, ResourceError);

    impl Drop for Ending {
        fn drop(&mut self) {
            self.0.fail(&self.1);
        }
    }

    let ending = Ending(
        shared,
        ResourceError::unavailable("the connection was closed"),
    );
    let silent_beats = Arc::new(AtomicU32::new(0));
    // A task of its own, so that a frame's arrival polls nothing else.
    let reading = read_frames(ending.0.clone(), reader, silent_beats.clone());
    let reading = AbortOnDropHandle::new(tokio::spawn(reading));
    tokio::spawn(async move {
        let mut ending = ending;
        let shared = &*ending.0;
        let goodbye = async {
            shared.released.cancelled().await;
            sleep(GOODBYE_TIMEOUT).await;
        };
        ending.1 = tokio::select! {
            biased;
            () = shared.failed.cancelled() => return,
            Err(cause) = shared.keep_sending() => cause,
            read = reading => match read {
                Ok(Err(cause)) => cause,
                _ => return,
            },
            Err(cause) = beat(shared, silence, &silent_beats) => cause,
            () = goodbye => return,
        };
    });
}

async fn read_frames(
    shared: Arc<Shared>,
    mut reader: Reader,
    silent_beats: Arc<AtomicU32>,
) -> Result<(), ResourceError> {
    loop {
        shared.route(
            reader
                .next(|| silent_beats.store(0, Ordering::Relaxed))
                .await?,
        )?;
    }
}

/// Counts beats, not time, so that a process that was frozen does not blame the broker.
async fn beat(
    shared: &Shared,
    silence: Duration,
    silent_beats: &AtomicU32,
) -> Result<(), ResourceError> {
    loop {
        sleep(silence / BEATS).await;
        if silent_beats.fetch_add(1, Ordering::Relaxed) > BEATS {
            let problem = format!("the broker has been silent for more than {silence:?}");
            return Err(ResourceError::unavailable(problem));
        }
        let mut wire = shared.wire.lock();
        wire.out.keep_alive().map_err(unsendable)?;
        if silent_beats.load(Ordering::Relaxed) > 1 {
            // Artemis does not answer keep-alives, and sends its own only every few seconds.
            wire.ping().map_err(unsendable)?;
        }
        shared.has_output.notify_one();
    }
}

//! One proxied connection. Its two sides have separate lives, joined by queues, so that a request
//! can outlive its client.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc::{Receiver, Sender, channel};
use tokio::task::JoinSet;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::{Action, Rule, Shared};

const CHUNK_BYTES: usize = 64 * 1024;
const QUEUED_CHUNKS: usize = 256;

/// Bytes on their way. None at all means that the sender closed the connection.
struct Chunk {
    bytes: Vec<u8>,
    sent: Instant,
}

struct Link {
    shared: Arc<Shared>,
    /// Resets the client.
    cut: CancellationToken,
    in_burst: AtomicBool,
    /// The rules whose requests the server has been given and has not yet answered.
    unanswered: Mutex<Vec<Arc<Rule>>>,
}

pub(super) async fn accept(listener: TcpListener, shared: Arc<Shared>) {
    let mut links = JoinSet::new();
    loop {
        while links.try_join_next().is_some() {}
        let Ok((client, _)) = listener.accept().await else {
            tokio::task::yield_now().await;
            continue;
        };
        let link = Link {
            shared: shared.clone(),
            cut: shared.reset.lock().child_token(),
            in_burst: AtomicBool::new(false),
            unanswered: Mutex::default(),
        };
        if shared.conditions.borrow().refusing {
            let _ = client.set_zero_linger();
        } else {
            links.spawn(link.run(client));
        }
    }
}

impl Link {
    async fn run(self, client: TcpStream) {
        let (requests_in, requests_out) = channel(QUEUED_CHUNKS);
        let (replies_in, replies_out) = channel(QUEUED_CHUNKS);
        tokio::join!(
            self.client_side(client, requests_in, replies_out),
            self.server_side(requests_out, replies_in),
        );
    }

    async fn client_side(
        &self,
        mut client: TcpStream,
        requests: Sender<Chunk>,
        mut replies: Receiver<Chunk>,
    ) {
        let _ = client.set_nodelay(true);
        let (mut reader, mut writer) = client.split();
        let reading = async {
            while pass_on(read(&mut reader).await, &requests).await {}
            std::future::pending().await
        };
        let writing = async {
            while let Some(chunk) = replies.recv().await {
                self.travel(&chunk).await;
                if chunk.bytes.is_empty() || writer.write_all(&chunk.bytes).await.is_err() {
                    break;
                }
            }
        };
        tokio::select! {
            biased;
            () = self.cut.cancelled() => drop(client.set_zero_linger()),
            () = writing => {}
            () = reading => {}
        }
    }

    async fn server_side(&self, requests: Receiver<Chunk>, replies: Sender<Chunk>) {
        let port = self.shared.target.load(Ordering::Relaxed);
        let Ok(mut server) = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await else {
            return self.cut.cancel();
        };
        let _ = server.set_nodelay(true);
        let (mut reader, writer) = server.split();
        let reading = async {
            while {
                let chunk = read(&mut reader).await;
                self.note_reply();
                pass_on(chunk, &replies).await
            } {}
        };
        tokio::join!(reading, self.deliver(requests, writer));
        self.note_reply();
    }

    async fn deliver(&self, mut requests: Receiver<Chunk>, mut server: WriteHalf<'_>) {
        let mut previous = Vec::new();
        let mut outlives_client = false;
        while let Some(chunk) = requests.recv().await {
            tokio::select! {
                biased;
                () = self.cut.cancelled(), if !outlives_client => break,
                () = self.travel(&chunk) => {}
            }
            if chunk.bytes.is_empty() {
                break;
            }
            if let Some(rule) = self.take_rule(&previous, &chunk.bytes) {
                rule.matched.cancel();
                if rule.action == Action::Hold {
                    rule.released.cancelled().await;
                }
                outlives_client = true;
                self.unanswered.lock().push(rule);
            }
            if !self.in_burst.swap(true, Ordering::Relaxed) {
                self.shared.round_trips.fetch_add(1, Ordering::Relaxed);
            }
            if server.write_all(&chunk.bytes).await.is_err() {
                break;
            }
            previous = chunk.bytes;
        }
        // A close, unlike a reset, lets the server read all that it was given.
        let _ = server.shutdown().await;
    }

    /// Disarms and returns the first rule whose pattern ends in `bytes`.
    fn take_rule(&self, previous: &[u8], bytes: &[u8]) -> Option<Arc<Rule>> {
        let mut rules = self.shared.rules.lock();
        let index = rules.iter().position(|rule| {
            let Some(overlap) = rule.pattern.len().checked_sub(1) else {
                return true;
            };
            [&previous[previous.len().saturating_sub(overlap)..], bytes]
                .concat()
                .windows(rule.pattern.len())
                .any(|window| window == rule.pattern)
        })?;
        Some(rules.remove(index))
    }

    fn note_reply(&self) {
        self.in_burst.store(false, Ordering::Relaxed);
        for rule in self.unanswered.lock().drain(..) {
            if rule.action == Action::LoseReply {
                self.cut.cancel();
            }
            rule.answered.cancel();
        }
    }

    /// Waits out the delay and any black hole.
    async fn travel(&self, chunk: &Chunk) {
        let mut conditions = self.shared.conditions.subscribe();
        let delay = conditions.borrow().delay;
        if !delay.is_zero() {
            tokio::time::sleep_until(chunk.sent + delay).await;
        }
        let _ = conditions.wait_for(|now| !now.black_hole).await;
    }
}

async fn read(from: &mut ReadHalf<'_>) -> Chunk {
    let mut bytes = Vec::with_capacity(CHUNK_BYTES);
    // A failed read leaves no bytes, and so counts as a close.
    let _ = from.read_buf(&mut bytes).await;
    Chunk {
        bytes,
        sent: Instant::now(),
    }
}

/// Queues `chunk`, or discards it if the other side has gone. Returns whether more may follow.
async fn pass_on(chunk: Chunk, queue: &Sender<Chunk>) -> bool {
    let open = !chunk.bytes.is_empty();
    let _ = queue.send(chunk).await;
    open
}

//! A loopback TCP proxy that breaks the link between a client and a private server.
//!
//! Rules look for bytes in what the client sends, so they need a link without TLS. A prepared
//! statement's text crosses the link only the first time that a connection uses it.

mod link;

use std::io;
use std::net::Ipv4Addr;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio_util::sync::{CancellationToken, DropGuard};
use tokio_util::task::AbortOnDropHandle;

use crate::servers::process::Port;
use crate::{Result, eventually};

/// A proxy in front of one loopback port. It runs on the runtime that started it, and dropping it
/// closes every connection.
#[derive(Debug)]
pub struct Proxy {
    port: Port,
    shared: Arc<Shared>,
    _accepting: AbortOnDropHandle<()>,
}

#[derive(Debug, Default)]
struct Shared {
    target: AtomicU16,
    conditions: watch::Sender<Conditions>,
    /// Cancelled, and replaced, to reset the connections made so far.
    reset: Mutex<CancellationToken>,
    rules: Mutex<Vec<Arc<Rule>>>,
    round_trips: AtomicU64,
}

#[derive(Debug, Default, Clone, Copy)]
struct Conditions {
    refusing: bool,
    black_hole: bool,
    delay: Duration,
}

/// The tokens serve as flags that can be awaited.
#[derive(Debug)]
struct Rule {
    pattern: Vec<u8>,
    action: Action,
    matched: CancellationToken,
    released: CancellationToken,
    answered: CancellationToken,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Action {
    LoseReply,
    Hold,
}

impl Proxy {
    /// Starts a proxy in front of the server that `url` names, which must be on 127.0.0.1.
    pub async fn to(url: &str) -> Result<Self> {
        Self::to_port(loopback_port(url)?).await
    }

    /// Starts a proxy in front of a port on 127.0.0.1.
    pub async fn to_port(target: u16) -> Result<Self> {
        let port = Port::reserve()?;
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port.number())).await?;
        let shared = Arc::new(Shared {
            target: target.into(),
            ..Shared::default()
        });
        let accepting = tokio::spawn(link::accept(listener, shared.clone()));
        Ok(Self {
            port,
            shared,
            _accepting: AbortOnDropHandle::new(accepting),
        })
    }

    /// The port that the proxy listens on.
    pub fn port(&self) -> u16 {
        self.port.number()
    }

    /// `url`, with the proxy in place of its host and port.
    pub fn url_for(&self, url: &str) -> String {
        redirect(url, self.port())
    }

    /// Sends new connections to another port, as a failover would.
    pub fn retarget(&self, port: u16) {
        self.shared.target.store(port, Ordering::Relaxed);
    }

    /// Resets every open connection. Bytes on their way are lost, except a [held](Self::hold)
    /// request.
    pub fn reset(&self) {
        std::mem::take(&mut *self.shared.reset.lock()).cancel();
    }

    /// Resets each new connection until [`heal`](Self::heal). Open ones carry on.
    pub fn refuse(&self) {
        self.change(|conditions| conditions.refusing = true);
    }

    /// Lets nothing through, not even the close of a connection, until [`heal`](Self::heal). As
    /// after a real partition, what was sent meanwhile then arrives.
    pub fn black_hole(&self) {
        self.change(|conditions| conditions.black_hole = true);
    }

    /// Adds `one_way` of latency in each direction until [`heal`](Self::heal).
    pub fn delay(&self, one_way: Duration) {
        self.change(|conditions| conditions.delay = one_way);
    }

    /// Ends refusal, black hole and delay. Rules that have not fired stay armed.
    pub fn heal(&self) {
        self.change(|conditions| *conditions = Conditions::default());
    }

    /// Drops the rules that have not fired.
    pub fn disarm(&self) {
        self.shared.rules.lock().clear();
    }

    /// Forwards the next request that contains `pattern`, and resets its client in place of the
    /// server's reply.
    pub fn lose_reply(&self, pattern: impl AsRef<[u8]>) -> LostReply {
        LostReply(self.arm(pattern.as_ref(), Action::LoseReply))
    }

    /// Keeps back the next request that contains `pattern`, and all that follows on its connection.
    /// The server's side stays open, so the request can arrive after its client has gone.
    pub fn hold(&self, pattern: impl AsRef<[u8]>) -> HeldRequest {
        let rule = self.arm(pattern.as_ref(), Action::Hold);
        HeldRequest {
            _release: rule.released.clone().drop_guard(),
            rule,
        }
    }

    /// How many bursts clients have sent, over all connections. A reply ends a burst.
    pub fn round_trips(&self) -> u64 {
        self.shared.round_trips.load(Ordering::Relaxed)
    }

    fn change(&self, change: impl FnOnce(&mut Conditions)) {
        self.shared.conditions.send_modify(change);
    }

    fn arm(&self, pattern: &[u8], action: Action) -> Arc<Rule> {
        let rule = Arc::new(Rule {
            pattern: pattern.to_vec(),
            action,
            matched: CancellationToken::new(),
            released: CancellationToken::new(),
            answered: CancellationToken::new(),
        });
        self.shared.rules.lock().push(rule.clone());
        rule
    }
}

impl Rule {
    async fn expect(&self, flag: &CancellationToken, event: &str) {
        let what = format!("{event} \"{}\"", self.pattern.escape_ascii());
        eventually(&what, || async {
            flag.cancelled().await;
            true
        })
        .await;
    }
}

/// A rule made by [`Proxy::lose_reply`]. It stays armed if this is dropped.
#[derive(Debug)]
pub struct LostReply(Arc<Rule>);

impl LostReply {
    /// Waits until the server has replied and the reply has been lost.
    ///
    /// # Panics
    ///
    /// After [`PATIENCE`](crate::PATIENCE).
    pub async fn fired(&self) {
        self.0.expect(&self.0.answered, "the reply to").await;
    }

    /// Whether the reply has been lost.
    pub fn has_fired(&self) -> bool {
        self.0.answered.is_cancelled()
    }
}

/// A rule made by [`Proxy::hold`].
#[derive(Debug)]
#[must_use = "dropping this releases the request"]
pub struct HeldRequest {
    rule: Arc<Rule>,
    _release: DropGuard,
}

impl HeldRequest {
    /// Waits until a request is being held.
    ///
    /// # Panics
    ///
    /// After [`PATIENCE`](crate::PATIENCE).
    pub async fn fired(&self) {
        let rule = &self.rule;
        rule.expect(&rule.matched, "a request with").await;
    }

    /// Whether a request has been caught.
    pub fn has_fired(&self) -> bool {
        self.rule.matched.is_cancelled()
    }

    /// Lets the request go on to the server.
    pub fn release(&self) {
        self.rule.released.cancel();
    }

    /// Waits until the server has replied to the released request, or has hung up.
    ///
    /// # Panics
    ///
    /// After [`PATIENCE`](crate::PATIENCE).
    pub async fn answered(&self) {
        let rule = &self.rule;
        rule.expect(&rule.answered, "the reply to").await;
    }
}

/// Where `host:port` stands in `url`.
fn address_in(url: &str) -> Range<usize> {
    let start = url.find("://").map_or(0, |scheme| scheme + "://".len());
    let authority = url[start..].split(['/', '?']).next().unwrap_or_default();
    start + authority.rfind('@').map_or(0, |user| user + 1)..start + authority.len()
}

fn loopback_port(url: &str) -> io::Result<u16> {
    url[address_in(url)]
        .strip_prefix("127.0.0.1:")
        .and_then(|port| port.parse().ok())
        .ok_or_else(|| io::Error::other("the proxy needs a URL with 127.0.0.1 and a port"))
}

/// `url`, pointed at another port on 127.0.0.1.
pub(crate) fn redirect(url: &str, port: u16) -> String {
    let mut redirected = url.to_owned();
    redirected.replace_range(address_in(url), &format!("127.0.0.1:{port}"));
    redirected
}

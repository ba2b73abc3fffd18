//! A broker handle with shortcuts. Branches are driven by hand, so that a test can stop between
//! any two steps.

use std::fmt::Debug;
use std::time::Duration;

use handfast::conformance::TestBranch;
use handfast::participant::{Enlist, PreparedId};
use handfast::{BoxError, Broker, Consumer, Delivery, Destination, ErrorKind, Message, Xid};
use handfast_chaos::servers::process::random_word;
use handfast_chaos::servers::{ActiveMq, Product};
use handfast_chaos::{PATIENCE, Proxy};

/// How long a message that must not come is waited for.
pub const QUIET: Duration = Duration::from_millis(300);

pub struct Rig<'s> {
    pub server: &'s ActiveMq,
    pub mq: Broker,
    url: String,
}

/// A handle on each shared broker that this run covers.
pub async fn rigs() -> impl Iterator<Item = Rig<'static>> {
    let servers = Product::covered().iter().copied().map(ActiveMq::shared);
    let servers = futures_util::future::try_join_all(servers).await;
    // Lazily, so that the last line that a failed test printed names its broker.
    servers.unwrap().into_iter().map(Rig::new)
}

pub fn name(prefix: &str) -> String {
    format!("{prefix}.{}", random_word())
}

pub fn texts<'m>(messages: impl IntoIterator<Item = &'m Message>) -> Vec<String> {
    let text = |message: &Message| message.body.as_text().unwrap().to_owned();
    messages.into_iter().map(text).collect()
}

pub async fn next(consumer: &mut Consumer) -> Delivery {
    let mut batch = consumer.receive_batch(1, PATIENCE).await.unwrap();
    batch.pop().expect("a message")
}

/// Receives and acknowledges exactly `count` messages, and checks that no more follow.
pub async fn drain(consumer: &mut Consumer, count: usize) -> Vec<Message> {
    let mut messages = Vec::new();
    while messages.len() < count {
        let batch = consumer.receive_batch(1000, PATIENCE).await.unwrap();
        assert!(!batch.is_empty(), "only {} of {count}", messages.len());
        consumer.acknowledge(&batch).await.unwrap();
        messages.extend(batch.iter().map(|delivery| delivery.message().clone()));
    }
    assert_eq!(messages.len(), count);
    assert_quiet(consumer).await;
    messages
}

pub async fn assert_quiet(consumer: &mut Consumer) {
    let extra = consumer.receive_batch(1, QUIET).await.unwrap();
    assert!(extra.is_empty(), "{extra:?}");
}

#[track_caller]
pub fn assert_fails<T: Debug>(
    result: Result<T, impl Into<BoxError>>,
    kind: ErrorKind,
    words: &str,
) {
    let error = result.map_err(Into::<BoxError>::into).unwrap_err();
    assert!(error.to_string().contains(words), "{error}");
    assert_eq!(ErrorKind::of(&*error), kind, "{error}");
}

impl<'s> Rig<'s> {
    pub fn new(server: &'s ActiveMq) -> Self {
        Self::at(server, &server.url())
    }

    pub fn at(server: &'s ActiveMq, url: &str) -> Self {
        println!("on {server:?}");
        let mq = Broker::open("mq", url).unwrap();
        let url = url.to_owned();
        Self { server, mq, url }
    }

    /// Another handle on the same broker, as another process would have.
    pub fn with(&self, options: &str) -> Self {
        Self::at(self.server, &format!("{}{options}", self.url))
    }

    pub async fn proxied(&self, options: &str) -> (Self, Proxy) {
        let proxy = Proxy::to_port(self.server.port()).await.unwrap();
        let url = proxy.url_for(&self.server.url()) + options;
        (Self::at(self.server, &url), proxy)
    }

    pub fn is_artemis(&self) -> bool {
        self.server.product() == Product::Artemis
    }

    /// A branch that acknowledges `acks` and sends each text to its queue.
    pub async fn branch(&self, acks: &[&Delivery], sends: &[(&str, &str)]) -> TestBranch {
        let test = TestBranch::start(&self.mq).await.unwrap();
        let guard = test.guard(&self.mq).await.unwrap();
        for delivery in acks {
            guard.acknowledge(delivery).await.unwrap();
        }
        for &(queue, text) in sends {
            guard.send(queue, Message::text(text)).await.unwrap();
        }
        test
    }

    pub async fn send(
        &self,
        to: impl Into<Destination>,
        messages: impl IntoIterator<Item = Message>,
    ) -> Result<(), BoxError> {
        let (test, to) = (TestBranch::start(&self.mq).await?, to.into());
        for message in messages {
            test.guard(&self.mq).await?.send(&to, message).await?;
        }
        test.prepare().await?;
        test.branch.commit().await?;
        Ok(())
    }

    /// A new queue that holds these texts.
    pub async fn queue_of(&self, prefix: &str, texts: &[&str]) -> String {
        let (queue, messages) = (name(prefix), texts.iter().copied().map(Message::text));
        self.send(&queue, messages).await.unwrap();
        queue
    }

    pub async fn consume(&self, queue: &str) -> Consumer {
        self.mq.consume(queue).await.unwrap()
    }

    pub async fn waiting(&self, queue: &str) -> Vec<String> {
        texts(&self.mq.browse(queue, 100).await.unwrap())
    }

    pub async fn is_prepared(&self, xid: &Xid) -> bool {
        let scan = self.mq.participant().recover().await.unwrap();
        let id = PreparedId::Xid(xid.clone());
        scan.prepared.iter().any(|branch| branch.id == id)
    }
}

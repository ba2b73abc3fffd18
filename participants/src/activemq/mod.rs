//! ActiveMQ Classic and Artemis, through one OpenWire client.
//!
//! Both brokers can lose or repeat a message while they answer that all is well. The rules that
//! prevent it shape this module:
//!
//! 1. A branch tells the broker nothing until it is asked to vote. Then its begin, sends,
//!    acknowledgements and prepare go out in one write ([`branch`]). Artemis delivers a send at
//!    once if its branch has expired, so no branch stays open there while user code runs.
//! 2. Classic votes yes after refusing a send, and its complaint can arrive after the vote. So a
//!    vote counts only once a fence has flushed the complaints ([`connection`]).
//! 3. Both ignore an acknowledgement from a consumer that no longer holds the message. So whenever
//!    it is unclear who holds what, the consumer is closed and its deliveries are void ([`link`]).
//! 4. A branch is rolled back from another connection only when no send of it can still be on its
//!    way ([`recovery`], [`client`]).
//! 5. Classic lets two commits of one branch run at once, and may then announce its sends before
//!    they are indexed, which hides them. So every commit of a branch runs under one connection id,
//!    which the broker gives to one connection at a time ([`recovery`], [`client`]).

mod attempt;
mod branch;
mod browse;
mod client;
mod connection;
mod convert;
mod doctor;
mod failure;
mod feed;
mod fence;
mod handshake;
mod link;
mod openwire;
mod outbox;
mod outlet;
mod recovery;
mod settings;
mod socket;
mod verdict;

use std::any::Any;
use std::sync::Arc;

use async_trait::async_trait;
use handfast_coordinator::participant::Participant;
use handfast_coordinator::{Error, ResourceError};

use self::branch::BrokerBranch;
use self::client::Client;
use self::feed::{Feeds, subscription};
use self::recovery::Manager;
use self::settings::Settings;
use crate::transport::{Receiver, Session, Transport};
use crate::{ConsumerOptions, Message, Source};

struct ActiveMq {
    client: Arc<Client>,
    manager: Arc<Manager>,
    feeds: Feeds,
}

/// The transport for an `activemq://` or `artemis://` URL. Nothing connects yet.
pub(crate) fn open(name: &str, url: &str) -> Result<Arc<dyn Transport>, Error> {
    let settings = Settings::parse(url)
        .map_err(|problem| Error::Config(format!("resource {name}: {problem}")))?;
    let client = Arc::new(Client::new(settings));
    Ok(Arc::new(ActiveMq {
        manager: Arc::new(Manager::new(name, client.clone())),
        feeds: Feeds::default(),
        client,
    }))
}

#[async_trait]
impl Transport for ActiveMq {
    fn participant(&self) -> Arc<dyn Participant> {
        self.manager.clone()
    }

    fn session<'t>(&self, work: &'t (dyn Any + Send + Sync)) -> Option<&'t dyn Session> {
        Some(work.downcast_ref::<BrokerBranch>()?)
    }

    async fn consume(
        &self,
        source: &Source,
        options: &ConsumerOptions,
    ) -> Result<Box<dyn Receiver>, ResourceError> {
        Ok(Box::new(
            self.feeds.join(&self.client, source, options).await?,
        ))
    }

    async fn unsubscribe(&self, topic: &str, name: &str) -> Result<(), ResourceError> {
        let durable = subscription(topic, name);
        self.client.await_closing().await;
        let connection = self.client.connect(Some(&durable.client_id)).await?;
        let answer = connection.ask(|out, reply| out.remove_subscription(reply, &durable))?;
        match connection.wait(answer).await {
            Err(failure) if !failure.is_missing_destination() => Err(failure.into()),
            _ => Ok(()),
        }
    }

    async fn browse(&self, queue: &str, limit: usize) -> Result<Vec<Message>, ResourceError> {
        let lease = self.client.borrow().await?;
        let found = browse::browse(&lease.connection, queue, None, limit).await?;
        let limit = self.client.settings.max_frame;
        Ok(found
            .iter()
            .map(|dispatch| convert::received(dispatch, limit))
            .collect())
    }

    fn delivery_limit(&self) -> Option<u32> {
        // Its max-delivery-attempts. Classic leaves the limit to the client.
        matches!(self.client.settings.kind, settings::Kind::Artemis).then_some(10)
    }

    async fn close(&self) {
        self.client.close().await;
    }
}

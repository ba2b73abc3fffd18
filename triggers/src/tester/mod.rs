//! Running a handler in a unit test, with a database and no broker.

mod recorder;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use handfast_coordinator::participant::{Enlist, Participant};
use handfast_coordinator::{Coordinator, Error};
use handfast_participants::{Broker, Delivery, Destination, Message, Postgres, Redeliveries};
use sqlx::{ConnectOptions, PgPool};

use self::recorder::{NoReceipt, Recorder};
use crate::handler::{Bound, Handle};
use crate::received::Part;
use crate::received::sealed::Positioned;
use crate::{Fault, Handler, Input, Joined, Received};

const SHUTDOWN_DEADLINE: Duration = Duration::from_secs(5);

/// Delivers messages to a handler, one attempt at a time, in a real transaction on a test's
/// database. It puts the decision log in that database, in the schema `handfast`, and needs no
/// prepared transactions.
#[derive(Clone)]
pub struct Tester {
    database: Postgres,
    recorder: Recorder,
    others: Vec<Arc<dyn Participant>>,
    redeliveries: Redeliveries,
    attempt: u32,
}

/// What a handler did.
#[derive(Debug)]
#[non_exhaustive]
pub struct Tested {
    /// `Ok` if the transaction committed. Otherwise it rolled back, and this is why.
    pub outcome: Result<(), Fault>,
    /// What it sent through [`Tester::broker`], in order. Nothing, if it rolled back.
    pub sent: Vec<(Destination, Message)>,
}

impl Tester {
    /// Uses the pool that `#[sqlx::test]` hands out, or any other.
    pub fn new(pool: &PgPool) -> Self {
        Self {
            database: Postgres::from_pool("tester.database", pool.clone()),
            recorder: Recorder::default(),
            others: Vec::new(),
            redeliveries: Redeliveries::Count(0),
            attempt: 1,
        }
    }

    /// The database, for the handler's state.
    pub fn database(&self) -> Postgres {
        self.database.clone()
    }

    /// A broker for the handler's state, which only records what is sent.
    pub fn broker(&self) -> Broker {
        Broker::from_transport(Arc::new(self.recorder.clone()))
    }

    /// Lets the handler enlist another resource.
    #[must_use]
    pub fn register(mut self, resource: &impl Enlist) -> Self {
        self.others.push(resource.participant());
        self
    }

    /// Sets the redelivery count that the handler sees. The default is 0.
    #[must_use]
    pub fn redeliveries(mut self, redeliveries: Redeliveries) -> Self {
        self.redeliveries = redeliveries;
        self
    }

    /// Sets the attempt number that the handler sees. The default is 1.
    #[must_use]
    pub fn attempt(mut self, attempt: u32) -> Self {
        self.attempt = attempt;
        self
    }

    /// Delivers one message. It fails only if the decision log cannot be set up.
    pub async fn deliver<S: Send + Sync, M: Input, Shape>(
        &self,
        state: S,
        handler: impl Handler<S, M, (), Shape>,
        message: Message,
    ) -> Result<Tested, Error> {
        self.deliver_batch(state, handler, [message]).await
    }

    /// Delivers messages in one transaction.
    pub async fn deliver_batch<S: Send + Sync, M: Input, Shape>(
        &self,
        state: S,
        handler: impl Handler<S, M, (), Shape>,
        messages: impl IntoIterator<Item = Message>,
    ) -> Result<Tested, Error> {
        let batch = messages.into_iter().map(|message| self.alone(message));
        let batch = batch.enumerate().collect();
        self.run(&Bound::new(handler, state), batch).await
    }

    /// Delivers a complete All join. Each message's document type says which part it is.
    pub async fn deliver_join<S: Send + Sync, M: Input, Shape>(
        &self,
        state: S,
        handler: impl Handler<S, M, (), Shape>,
        messages: impl IntoIterator<Item = Message>,
    ) -> Result<Tested, Error> {
        let parts = messages.into_iter().map(|message| self.alone(message));
        let joined = parts.reduce(|mut before, mut next| {
            before.earlier.push(Part {
                document_type: before.last_type,
                resource: recorder::NAME.into(),
                source: before.last.source,
                history_key: None,
                message: before.last.message,
            });
            next.earlier = before.earlier;
            next
        });
        let joined = joined.ok_or_else(|| Error::Invalid("a join needs a message".into()))?;
        self.run(&Bound::new(handler, state), vec![(0, joined)])
            .await
    }

    fn alone(&self, message: Message) -> Joined {
        let last_type = message.envelope.document_type.as_deref();
        let last_type = last_type.unwrap_or_default().into();
        let source = handfast_participants::Source::from("test");
        let mut last = Received::of(&match self.redeliveries {
            Redeliveries::Count(count) => Delivery::counted(message, source, count, NoReceipt),
            Redeliveries::Unknown => Delivery::flagged(message, source, false, NoReceipt),
        });
        last.attempt = self.attempt;
        Joined {
            last,
            last_type,
            earlier: Vec::new(),
        }
    }

    /// The coordinator lives for one delivery, so that none is left to keep the test's database
    /// from being dropped.
    async fn run(&self, handler: &dyn Handle, messages: Positioned) -> Result<Tested, Error> {
        let log = self.database.pool().connect_options().to_url_lossy();
        let builder = Coordinator::builder("test", log.as_str())
            .register(&self.database)
            .register(&self.broker());
        let others = self.others.iter().cloned();
        let builder = others.fold(builder, |builder, other| {
            builder.register_participant(other)
        });
        let coordinator = builder.start().await?;
        let tx = coordinator.begin()?;
        let id = tx.id();
        let outcome = match handler.handle(&tx, messages).await {
            Ok(()) => tx.commit().await.map_err(Fault::of_commit),
            Err(blamed) => {
                tx.rollback().await;
                Err(blamed.fault)
            }
        };
        coordinator.shutdown(SHUTDOWN_DEADLINE).await;
        let sent = self.recorder.take_sent(id);
        Ok(Tested { outcome, sent })
    }
}

impl fmt::Debug for Tester {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tester").finish_non_exhaustive()
    }
}

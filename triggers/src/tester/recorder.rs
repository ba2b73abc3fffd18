//! A broker in memory that records what committed transactions sent.

use std::any::Any;
use std::collections::HashMap;
use std::sync::Arc;

use async_trait::async_trait;
use handfast_coordinator::participant::{
    Branch, BranchContext, CommitFailure, Content, Finish, Participant, Scan, Vote, Work,
};
use handfast_coordinator::{ResourceError, TransactionId, Xid};
use handfast_participants::transport::{Receipt, Receiver, Session, Transport};
use handfast_participants::{ConsumerOptions, Delivery, Destination, Message, Source};
use parking_lot::Mutex;

pub(super) const NAME: &str = "tester.broker";

type Sends = Vec<(Destination, Message)>;

#[derive(Clone, Default)]
pub(super) struct Recorder(Arc<Mutex<HashMap<Option<TransactionId>, Sends>>>);

impl Recorder {
    pub(super) fn take_sent(&self, id: TransactionId) -> Sends {
        self.0.lock().remove(&Some(id)).unwrap_or_default()
    }
}

fn only_records<T>() -> Result<T, ResourceError> {
    Err(ResourceError::setup("a tester's broker only records sends"))
}

#[async_trait]
impl Transport for Recorder {
    fn participant(&self) -> Arc<dyn Participant> {
        Arc::new(self.clone())
    }

    fn session<'t>(&self, work: &'t (dyn Any + Send + Sync)) -> Option<&'t dyn Session> {
        Some(work.downcast_ref::<Recording>()?)
    }

    async fn consume(
        &self,
        _: &Source,
        _: &ConsumerOptions,
    ) -> Result<Box<dyn Receiver>, ResourceError> {
        only_records()
    }

    async fn unsubscribe(&self, _: &str, _: &str) -> Result<(), ResourceError> {
        only_records()
    }

    async fn browse(&self, _: &str, _: usize) -> Result<Vec<Message>, ResourceError> {
        only_records()
    }

    async fn close(&self) {}
}

/// Its branches do not outlive their handles, so recovery finds none.
#[async_trait]
impl Participant for Recorder {
    fn name(&self) -> &str {
        NAME
    }

    async fn start(&self, context: &BranchContext) -> Result<Box<dyn Branch>, ResourceError> {
        Ok(Box::new(Recording {
            recorder: self.clone(),
            id: context.xid.origin().map(|(_, id)| id),
            sends: Mutex::default(),
        }))
    }

    async fn recover(&self) -> Result<Scan, ResourceError> {
        Ok(Scan {
            server: NAME.into(),
            prepared: Vec::new(),
        })
    }

    async fn commit(&self, _: &Xid, _: Option<&str>) -> Result<Finish, ResourceError> {
        Ok(Finish::UnknownXid)
    }

    async fn rollback(&self, _: &Xid, _: Option<&str>) -> Result<Finish, ResourceError> {
        Ok(Finish::UnknownXid)
    }

    async fn forget(&self, _: &Xid) -> Result<(), ResourceError> {
        Ok(())
    }
}

struct Recording {
    recorder: Recorder,
    id: Option<TransactionId>,
    sends: Mutex<Sends>,
}

impl Recording {
    fn publish(&self) {
        let sends = std::mem::take(&mut *self.sends.lock());
        self.recorder.0.lock().insert(self.id, sends);
    }
}

#[async_trait]
impl Session for Recording {
    async fn send(&self, to: Destination, message: Message) -> Result<(), ResourceError> {
        self.sends.lock().push((to, message));
        Ok(())
    }

    async fn acknowledge(&self, _: &Delivery) -> Result<(), ResourceError> {
        only_records()
    }
}

#[async_trait]
impl Branch for Recording {
    fn work(&self) -> &(dyn Any + Send + Sync) {
        self
    }

    async fn end(&self) -> Result<Work, ResourceError> {
        Ok(Work {
            content: Content::Messages,
            can_prepare: true,
        })
    }

    async fn prepare(&self) -> Result<Vote, ResourceError> {
        Ok(Vote::Prepared {
            server: NAME.into(),
            receipt: None,
        })
    }

    async fn commit(&self) -> Result<Finish, ResourceError> {
        self.publish();
        Ok(Finish::Done)
    }

    async fn commit_one_phase(&self) -> Result<(), CommitFailure> {
        self.publish();
        Ok(())
    }

    async fn rollback(&self) -> Result<Finish, ResourceError> {
        Ok(Finish::Done)
    }
}

/// For a delivery that no broker holds.
pub(super) struct NoReceipt;

impl Receipt for NoReceipt {
    fn is_held(&self) -> bool {
        false
    }

    fn uncount(&self) {}
}

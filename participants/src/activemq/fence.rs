//! Hearing of Classic's failures without asking it for answers.
//!
//! Asking Classic to answer a persistent send or acknowledgement costs a disk flush each. Without
//! that, it reports a failure as a connection error, which waits in the queue of outgoing
//! messages while the answer to a later prepare overtakes it. So each run of such commands ends
//! with a pull on a topic that nobody sends to. Its "no message" passes through the same queue,
//! after any error. Counting producer acknowledgements would not do: a virtual destination gives
//! none or several for one send, and acknowledgements give none.

use std::collections::VecDeque;

use tokio::sync::oneshot;

use super::connection::{Answer, Connection};
use super::failure::Failure;
use super::openwire::{Address, CodecError, ConsumerInfo, Encoder, Exception, Reply};

/// The id of the fence's consumer. Real ones count from 1.
pub(super) const CONSUMER: i64 = 0;
/// Users need rights on the advisory topics anyway, and networks of brokers do not forward them.
const TOPIC: &str = "ActiveMQ.Advisory.Handfast";

pub(super) struct Fence {
    topic: Address,
    /// Each with whether a pull was written for it. The others share the next pull.
    watchers: VecDeque<(oneshot::Sender<Reply>, bool)>,
    /// The first error since the last pull came back.
    complaint: Option<Exception>,
}

impl Fence {
    /// Writes a pull. The answer fails if any command since the last one did.
    pub fn pull(&mut self, out: &mut Encoder) -> Result<Answer, CodecError> {
        out.pull(CONSUMER, &self.topic)?;
        Ok(self.watch(true))
    }

    /// The answer to the next pull, whoever writes it.
    pub fn next_pull(&mut self) -> Answer {
        self.watch(false)
    }

    fn watch(&mut self, has_pull: bool) -> Answer {
        let (sender, answer) = oneshot::channel();
        self.watchers.push_back((sender, has_pull));
        answer
    }

    pub fn note_error(&mut self, exception: Exception) {
        self.complaint.get_or_insert(exception);
    }

    pub fn note_pulled(&mut self) {
        let reply = self.complaint.take().map_or(Reply::Done, Reply::Failed);
        while let Some((sender, has_pull)) = self.watchers.pop_front() {
            drop(sender.send(reply.clone()));
            if has_pull {
                break;
            }
        }
    }
}

impl Connection {
    /// Sets up the fence on Classic. If the user may not, every command gets its own answer.
    pub async fn raise_fence(&self) -> Result<(), Failure> {
        let topic = Address::topic(TOPIC);
        let info = ConsumerInfo::new(CONSUMER, &topic, 0);
        let opened = self.ask(|out, reply| out.consumer_info(reply, &info))?;
        match self.wait(opened).await {
            Ok(_) => {
                self.shared.wire.lock().fence = Some(Fence {
                    topic,
                    watchers: VecDeque::new(),
                    complaint: None,
                });
            }
            Err(Failure::Refused(cause)) => tracing::warn!(
                %cause,
                "cannot consume from the topic {TOPIC}, so every send and acknowledgement \
                 costs the broker a disk flush"
            ),
            Err(lost) => return Err(lost),
        }
        Ok(())
    }
}

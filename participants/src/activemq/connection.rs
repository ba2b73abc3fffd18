//! One connection: commands go into a buffer without waiting, and answers find their way back.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use handfast_coordinator::ResourceError;
use parking_lot::Mutex;
use tokio::sync::{Notify, RwLock, oneshot};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::failure::{Failure, unsendable};
use super::fence::{self, Fence};
use super::openwire::{CodecError, ConsumerInfo, Dispatch, Encoder, Incoming, Reply, TxId, Verb};
use super::outlet::Outlet;
use super::settings::Kind;
use super::socket::Writer;
use super::verdict::Pace;

/// The reply to a command, once it comes.
pub(super) type Answer = oneshot::Receiver<Reply>;

/// Where a consumer's messages go. It is called with no lock held.
pub(super) trait Listener: Send + Sync {
    /// Takes a message, or `None` at the end of a browse.
    fn deliver(&self, dispatch: Option<Box<Dispatch>>);

    /// The consumer is gone, and the broker has taken its messages back.
    fn lose(&self, cause: &ResourceError);
}

/// A connection that has logged in. Dropping it says goodbye to the broker.
pub(super) struct Connection {
    pub shared: Arc<Shared>,
    pub id: String,
    pub client_id: String,
    /// Tells this broker's data from another's.
    pub server: String,
    /// Tells one start of Classic from the next.
    pub run: Option<String>,
    /// The largest frame that both ends take.
    pub max_frame: usize,
    pub timeout: Duration,
    /// Counts the connections that have yet to finish their goodbye.
    pub closing: TaskTracker,
    /// Shared by the commits that wait for a later branch's fence, until they have acted on it.
    pub quiet_commits: RwLock<()>,
    pub pace: Pace,
}

/// What a connection shares with the task that serves its socket.
pub(super) struct Shared {
    pub wire: Mutex<Wire>,
    pub has_output: Notify,
    pub failed: CancellationToken,
    pub released: CancellationToken,
}

/// The commands that have yet to be written, and those that have yet to be answered.
pub(super) struct Wire {
    pub out: Encoder,
    /// Absent while someone writes through it.
    pub outlet: Option<Outlet>,
    kind: Kind,
    pub fence: Option<Fence>,
    last_command: i32,
    last_consumer: i64,
    answers: HashMap<i32, oneshot::Sender<Reply>>,
    listeners: HashMap<i64, Weak<dyn Listener>>,
    pub failure: Option<ResourceError>,
    goodbye: Option<TaskTrackerToken>,
}

impl Wire {
    /// Writes a command that the broker is to answer.
    pub fn ask(
        &mut self,
        command: impl FnOnce(&mut Encoder, Option<i32>) -> Result<(), CodecError>,
    ) -> Result<Answer, CodecError> {
        // 0 is the id of every command that wants no answer.
        self.last_command = self.last_command.checked_add(1).unwrap_or(1);
        command(&mut self.out, Some(self.last_command))?;
        let (sender, answer) = oneshot::channel();
        self.answers.insert(self.last_command, sender);
        Ok(answer)
    }

    /// Writes an XA verb that the broker is to answer.
    pub fn verb(&mut self, verb: Verb, tx: &TxId) -> Result<Answer, CodecError> {
        self.ask(|out, reply| out.transaction(reply, verb, Some(tx)))
    }

    /// Writes a part of a transaction's work, and adds to `checks` what shows that it failed.
    /// Classic needs a [`fence`](Self::fence) after it; Artemis fails the prepare or the commit.
    pub fn work(
        &mut self,
        checks: &mut Vec<Answer>,
        command: impl FnOnce(&mut Encoder, Option<i32>) -> Result<(), CodecError>,
    ) -> Result<(), CodecError> {
        if self.kind == Kind::Classic && self.fence.is_none() {
            checks.push(self.ask(command)?);
            return Ok(());
        }
        command(&mut self.out, None)
    }

    /// Adds to `checks` an answer that fails if any work since the last fence did.
    pub fn fence(&mut self, checks: &mut Vec<Answer>) -> Result<(), CodecError> {
        if let Some(fence) = &mut self.fence {
            checks.push(fence.pull(&mut self.out)?);
        }
        Ok(())
    }

    /// Writes a command that does nothing, and that is answered after those before it.
    pub fn ping(&mut self) -> Result<Answer, CodecError> {
        let verb = match self.kind {
            Kind::Classic => Verb::End,
            Kind::Artemis => Verb::Forget,
        };
        self.verb(verb, &TxId::Local(0))
    }

    /// Opens a consumer under the id that [`Connection::consumer_id`] gave.
    pub fn listen(
        &mut self,
        info: &ConsumerInfo<'_>,
        listener: Weak<dyn Listener>,
    ) -> Result<Answer, CodecError> {
        let answer = self.ask(|out, reply| out.consumer_info(reply, info))?;
        self.listeners.insert(info.id, listener);
        Ok(answer)
    }
}

impl Shared {
    pub fn new(kind: Kind, out: Encoder, writer: Writer) -> Self {
        Self {
            wire: Mutex::new(Wire {
                out,
                outlet: Some(Outlet::new(writer)),
                kind,
                fence: None,
                last_command: 0,
                last_consumer: fence::CONSUMER,
                answers: HashMap::new(),
                listeners: HashMap::new(),
                failure: None,
                goodbye: None,
            }),
            has_output: Notify::new(),
            failed: CancellationToken::new(),
            released: CancellationToken::new(),
        }
    }

    /// Hands a frame to whoever waits for it. An error ends the connection.
    pub fn route(&self, incoming: Incoming) -> Result<(), ResourceError> {
        let mut wire = self.wire.lock();
        let fatal = |exception| {
            ResourceError::unavailable(format!("the broker reported an error: {exception}"))
        };
        match incoming {
            Incoming::Reply(id, reply) => match (wire.answers.remove(&id), reply) {
                (Some(sender), reply) => drop(sender.send(reply)),
                // Artemis can follow a success with the truth.
                (None, Reply::Failed(exception)) => return Err(fatal(exception)),
                (None, _) => {}
            },
            Incoming::Error(exception) => match &mut wire.fence {
                Some(fence) => fence.note_error(exception),
                None => return Err(fatal(exception)),
            },
            Incoming::Dispatch(fence::CONSUMER, _) => {
                wire.fence.iter_mut().for_each(Fence::note_pulled);
            }
            Incoming::Dispatch(consumer, dispatch) => {
                let listener = wire.listeners.get(&consumer).and_then(Weak::upgrade);
                drop(wire);
                if let Some(listener) = listener {
                    listener.deliver(dispatch);
                }
            }
            Incoming::ConsumerClosed(_) => {
                return Err(ResourceError::unavailable("the broker closed a consumer"));
            }
            Incoming::KeepAlive { answer: true } => {
                wire.out.keep_alive().map_err(unsendable)?;
                self.has_output.notify_one();
            }
            Incoming::Shutdown => return Err(ResourceError::unavailable("the broker is stopping")),
            _ => {}
        }
        Ok(())
    }

    /// Ends the connection at once. Whatever has not been written never will be.
    pub fn fail(&self, cause: &ResourceError) {
        let mut wire = self.wire.lock();
        wire.failure.get_or_insert_with(|| cause.clone());
        wire.out.take();
        wire.outlet = None;
        let unanswered = (std::mem::take(&mut wire.answers), wire.fence.take());
        let listeners = std::mem::take(&mut wire.listeners);
        drop(wire);
        self.failed.cancel();
        for listener in listeners.values().filter_map(Weak::upgrade) {
            listener.lose(cause);
        }
        // Last, so that whoever wakes finds its deliveries void.
        drop(unanswered);
    }
}

impl Connection {
    pub fn is_open(&self) -> bool {
        !self.shared.failed.is_cancelled()
    }

    /// Writes commands, with none of anyone else's between them. It does not wait, so a dropped
    /// future never leaves half a frame.
    pub fn write<T>(
        &self,
        commands: impl FnOnce(&mut Wire) -> Result<T, CodecError>,
    ) -> Result<T, ResourceError> {
        let written = self.write_later(commands);
        self.shared.has_output.notify_one();
        written
    }

    /// [`Connection::write`], for commands that nothing follows soon, so are not worth gathering.
    pub fn write_now<T>(
        &self,
        commands: impl FnOnce(&mut Wire) -> Result<T, CodecError>,
    ) -> Result<T, ResourceError> {
        let written = self.write_later(commands);
        self.shared.send_without_waiting();
        written
    }

    /// [`Connection::write`], for commands that go out only with the next ones.
    pub fn write_later<T>(
        &self,
        commands: impl FnOnce(&mut Wire) -> Result<T, CodecError>,
    ) -> Result<T, ResourceError> {
        let mut wire = self.shared.wire.lock();
        match &wire.failure {
            Some(failure) => Err(failure.clone()),
            None => commands(&mut wire).map_err(unsendable),
        }
    }

    /// Writes one command that the broker is to answer.
    pub fn ask(
        &self,
        command: impl FnOnce(&mut Encoder, Option<i32>) -> Result<(), CodecError>,
    ) -> Result<Answer, ResourceError> {
        self.write(|wire| wire.ask(command))
    }

    /// Waits for an answer. A broker that gives none in time loses the connection.
    pub async fn wait(&self, answer: Answer) -> Result<Reply, Failure> {
        match tokio::time::timeout(self.timeout, answer).await {
            Ok(Ok(Reply::Failed(exception))) => Err(Failure::Refused(exception)),
            Ok(Ok(reply)) => Ok(reply),
            Ok(Err(_)) | Err(_) => Err(self
                .abort(&format!(
                    "the broker gave no answer within {:?}; it may be out of memory or disk space",
                    self.timeout
                ))
                .into()),
        }
    }

    /// Waits for answers in turn, up to the first that fails.
    pub async fn check(&self, answers: Vec<Answer>) -> Result<(), Failure> {
        for answer in answers {
            self.wait(answer).await?;
        }
        Ok(())
    }

    /// Waits until the broker has run every command so far, and sent what they gave rise to.
    pub async fn settle(&self) -> Result<(), Failure> {
        let checks = self.write(|wire| {
            let mut checks = vec![wire.ping()?];
            wire.fence(&mut checks).map(|()| checks)
        })?;
        self.check(checks).await
    }

    /// Ends the connection at once, and returns why it ended, which may be an earlier cause.
    pub fn abort(&self, reason: &str) -> ResourceError {
        let cause = self.shared.wire.lock().failure.clone();
        let cause = cause.unwrap_or_else(|| ResourceError::unavailable(reason));
        self.shared.fail(&cause);
        cause
    }

    /// An id that no consumer of this connection has had.
    pub fn consumer_id(&self) -> i64 {
        let mut wire = self.shared.wire.lock();
        wire.last_consumer += 1;
        wire.last_consumer
    }

    /// Closes a consumer, if it is open.
    pub fn stop_listening(&self, consumer: i64, last_delivered: i64) {
        // On a dead connection it is closed already. The answer is asked for only so that a
        // refusal is not taken for a complaint about some branch's work.
        let _ = self.write(|wire| {
            let open = wire.listeners.remove(&consumer);
            open.map(|_| {
                wire.ask(|out, reply| out.remove_consumer(reply, consumer, last_delivered))
            })
            .transpose()
        });
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        let _ = self.write(|wire| {
            wire.goodbye = Some(self.closing.token());
            wire.out.shutdown()
        });
        self.shared.released.cancel();
    }
}

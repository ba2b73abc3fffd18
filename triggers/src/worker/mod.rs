//! One consumer, and the loop that turns its deliveries into transactions.
//!
//! A worker keeps a failed delivery in hand and retries it there. So order holds across retries,
//! and the broker's delivery count rises only when a process or a connection dies. Whenever it
//! gives one delivery back it gives back all, and closes its consumer.

mod attempt;
mod item;
mod renewal;
mod setback;
mod work;

use std::collections::{HashSet, VecDeque};
use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use handfast_coordinator::participant::{Enlist, PreparedId, within};
use handfast_coordinator::{Backoff, Error, ErrorKind, Lane, Xid};
use handfast_participants::{Broker, Consumer, ConsumerOptions, Source};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, timeout};

use self::attempt::Setback;
use self::item::{Item, Job};
use self::work::Outcome;
use crate::control::Phase;
use crate::runtime::Runtime;
use crate::{Acknowledge, Fault};

/// A worker takes about this much work ahead, so that quick handlers save round trips and slow
/// ones leave the other workers something to do.
const WORK_AHEAD: Duration = Duration::from_millis(50);
const MOST_AHEAD: usize = 16;
const IDLE_WAIT: Duration = Duration::from_secs(60);
const DRAIN_WAIT: Duration = Duration::from_millis(100);
const SCAN_TIMEOUT: Duration = Duration::from_secs(5);
const SCAN_INTERVAL: Duration = Duration::from_millis(100);
/// A branch that rolls back leaves the broker's list before its messages are back in their queue.
const AFTERMATH: Duration = Duration::from_secs(1);
/// How long a worker that is stopping waits for its last commit to be confirmed.
const LAST_REPLY: Duration = Duration::from_secs(5);

/// Why a worker lets go of its consumer.
enum Halt {
    /// The trigger is suspended or stopping, or has lost its turn.
    Paused,
    Drained,
    /// The consumer or its deliveries can no longer be relied on.
    Lost(String),
}

pub(crate) struct Worker {
    runtime: Arc<Runtime>,
    id: usize,
    broker: Broker,
    source: Source,
    lane: Lane,
    hand: VecDeque<Item>,
    consumer: Option<Consumer>,
    /// Halves when a batch fails as a whole, and grows back as messages succeed.
    batch_limit: usize,
    ahead: usize,
    /// Whether the handler is quick, and more messages are likely to be waiting.
    is_busy: bool,
    /// A broker that only flags redeliveries flags its whole backlog when it restarts. A message
    /// that kills processes comes first after each death, so only the first few need run alone.
    suspicion: usize,
    broken_connections: u32,
    outage_backoff: Backoff,
}

fn outage_backoff() -> Backoff {
    Backoff::new(Duration::from_millis(50), Duration::from_secs(2))
}

async fn unless_paused<T>(runtime: &Runtime, work: impl Future<Output = T>) -> Result<T, Halt> {
    tokio::select! {
        biased;
        done = work => Ok(done),
        () = runtime.until(|control| !control.may_work()) => Err(Halt::Paused),
    }
}

impl Worker {
    pub(crate) fn new(runtime: Arc<Runtime>, id: usize, broker: Broker, source: Source) -> Self {
        Self {
            lane: runtime.coordinator.lane(runtime.settings.options.clone()),
            batch_limit: runtime.settings.batch,
            suspicion: 2 * runtime.settings.batch.max(MOST_AHEAD),
            runtime,
            id,
            broker,
            source,
            hand: VecDeque::new(),
            consumer: None,
            ahead: 1,
            is_busy: false,
            broken_connections: 0,
            outage_backoff: outage_backoff(),
        }
    }

    pub(crate) async fn run(mut self, opening: mpsc::Sender<()>) {
        let mut opening = self.runtime.control.borrow().may_work().then_some(opening);
        while self.clock_in().await {
            let halt = loop {
                let opened = self.open().await;
                let halt = match opened {
                    Ok(()) => {
                        opening.take();
                        let Err(halt) = self.serve().await;
                        halt
                    }
                    Err(halt) => halt,
                };
                self.let_go().await;
                let Halt::Lost(cause) = halt else { break halt };
                self.runtime.begin_outage(self.id, cause.clone());
                opening.take();
                if let Err(halt) = self
                    .wait_out(cause, Some(self.broker.name().to_owned()))
                    .await
                {
                    break halt;
                }
            };
            opening.take();
            let _ = timeout(LAST_REPLY, self.lane.rest()).await;
            self.runtime.end_outage(self.id);
            (self.runtime.control).send_modify(|control| control.busy -= 1);
            if let Halt::Drained = halt {
                break;
            }
        }
    }

    /// Waits until the trigger runs. Returns false if it stops instead.
    async fn clock_in(&self) -> bool {
        loop {
            let runtime = &self.runtime;
            runtime
                .until(|now| now.may_work() || now.phase == Phase::Stopping)
                .await;
            let is_in = runtime.control.send_if_modified(|control| {
                control.busy += usize::from(control.may_work());
                control.may_work()
            });
            if is_in || runtime.control.borrow().phase == Phase::Stopping {
                return is_in;
            }
        }
    }

    async fn let_go(&mut self) {
        self.renew_worn().await;
        self.hand
            .drain(..)
            .for_each(|item| item.delivery.put_back());
        self.consumer = None;
    }

    async fn open(&mut self) -> Result<(), Halt> {
        let settings = &self.runtime.settings;
        let mut options = ConsumerOptions::default().with_exclusive(settings.is_serial());
        options.selector = settings.selector.clone();
        options.finds_repeats = settings.acknowledge == Acknowledge::Xa;
        // One batch is committing, one is running, and the next has to be in hand.
        options.prefetch =
            (settings.prefetch).or((settings.batch > 1).then_some(3 * settings.batch));
        let open = async {
            if settings.is_serial() {
                self.await_predecessors().await?;
            }
            self.broker.consume_with(&self.source, &options).await
        };
        let consumer = unless_paused(&self.runtime, open).await?;
        self.consumer = Some(consumer.map_err(|error| self.halt_for(error))?);
        self.runtime.end_outage(self.id);
        Ok(())
    }

    /// A broker hides a message whose acknowledgement is in doubt, and delivers those behind it.
    /// So a serial trigger first waits for what it has prepared, here or in another replica.
    async fn await_predecessors(&self) -> Result<(), Error> {
        let owners = self.runtime.control.borrow().past_owners.clone();
        let (participant, log) = (self.broker.participant(), self.runtime.coordinator.log_id());
        let mut awaited: Option<HashSet<Xid>> = None;
        loop {
            let scan = within(SCAN_TIMEOUT, participant.recover()).await;
            let scan = scan.map_err(|cause| Error::resource(self.broker.name(), cause))?;
            let left = scan.prepared.into_iter().filter_map(|branch| {
                let PreparedId::Xid(xid) = branch.id else {
                    return None;
                };
                let (its_log, id) = xid.origin()?;
                let is_awaited = awaited
                    .as_ref()
                    .is_none_or(|awaited| awaited.contains(&xid));
                (is_awaited && its_log == log && owners.contains(&id.incarnation())).then_some(xid)
            });
            let left: HashSet<_> = left.collect();
            if left.is_empty() {
                let state = &self.runtime.state;
                if awaited.is_some() || (owners.len() > 1 && state.has_fresh_abort(&owners).await?)
                {
                    sleep(AFTERMATH).await;
                }
                return Ok(());
            }
            awaited = Some(left);
            sleep(SCAN_INTERVAL).await;
        }
    }

    async fn serve(&mut self) -> Result<std::convert::Infallible, Halt> {
        loop {
            if !self.runtime.control.borrow().may_work() {
                return Err(Halt::Paused);
            }
            if self.hand.is_empty() {
                self.receive().await?;
            }
            // With the next message in hand, its BEGIN can travel with this one's commit.
            if self.is_busy && (1..=self.batch_limit).contains(&self.hand.len()) {
                self.receive().await?;
            }
            if !self.hand.is_empty() && self.runtime.control.borrow().may_work() {
                self.advance().await?;
            }
        }
    }

    /// Waits only if the hand is empty.
    async fn receive(&mut self) -> Result<(), Halt> {
        let (runtime, lane) = (&self.runtime, &self.lane);
        let settings = &runtime.settings;
        let consumer = self.consumer.as_mut().ok_or(Halt::Paused)?;
        let ahead = self.ahead.min(settings.prefetch.unwrap_or(usize::MAX));
        let (most, has_work) = (self.batch_limit.max(ahead), !self.hand.is_empty());
        let is_busy = &mut self.is_busy;
        let receiving = async {
            // Under load, the last commit's reply need not be waited for.
            let waiting = consumer.receive_batch(most, Duration::ZERO).await?;
            // The built-in broker gives a serial trigger nothing while it holds anything.
            *is_busy = waiting.len() > 1 && ahead > 1 && !settings.is_serial();
            if !waiting.is_empty() || has_work {
                return Ok(Some(waiting));
            }
            lane.rest().await;
            let wait = if settings.stops_when_empty {
                DRAIN_WAIT
            } else {
                IDLE_WAIT
            };
            let arrived = consumer.receive_batch(self.batch_limit, wait).await?;
            let may_be_drained = arrived.is_empty() && settings.stops_when_empty;
            Ok((!may_be_drained || !consumer.is_drained().await?).then_some(arrived))
        };
        let received = unless_paused(runtime, receiving).await?;
        let deliveries = received.map_err(|error| self.halt_for(error))?;
        let resource = self.broker.name().into();
        let deliveries = deliveries.ok_or(Halt::Drained)?.into_iter();
        let suspicion = &mut self.suspicion;
        (self.hand).extend(deliveries.map(|it| Item::new(settings, &resource, it, suspicion)));
        self.renew_worn().await;
        Ok(())
    }

    /// Runs one transaction, and acts on its outcome.
    async fn advance(&mut self) -> Result<(), Halt> {
        let sociable = self.hand.iter().take_while(|item| !item.runs_alone());
        let size = sociable.take(self.batch_limit).count().max(1);
        if self
            .hand
            .iter()
            .take(size)
            .any(|item| !item.delivery.is_held())
        {
            return Err(Halt::Lost("the broker took its messages back".into()));
        }
        let began_at = Instant::now();
        match self.attempt(size).await {
            Ok(Outcome::Done(_)) => {
                // Giving a message up is no sign that the next ones will fare better.
                if matches!(self.hand[0].job, Job::Handle) {
                    let grown = self.batch_limit + self.batch_limit / 4 + 1;
                    self.batch_limit = grown.min(self.runtime.settings.batch);
                }
                self.hand.drain(..size);
                let fits = WORK_AHEAD.div_duration_f64(began_at.elapsed()) as usize;
                self.ahead = fits.min(2 * self.ahead).clamp(1, MOST_AHEAD);
                (self.broken_connections, self.outage_backoff) = (0, outage_backoff());
                self.runtime.end_outage(self.id);
                Ok(())
            }
            Ok(Outcome::Retry(fault)) => self.retry(&fault, Job::Bury(fault.clone())).await,
            Err(Setback::RolledBack(blamed)) => self.after_rollback(size, blamed).await,
            Err(Setback::Crashed(crashes)) => {
                let cause =
                    format!("the process died {crashes} times with only this message running");
                self.hand[0].job = Job::Bury(Fault::of_runtime(Fault::CRASH, cause));
                Ok(())
            }
            Err(Setback::InDoubt(error)) => {
                self.hand.drain(..size);
                Err(match error.kind() {
                    ErrorKind::Setup => self.fail(error),
                    _ => Halt::Lost(error.to_string()),
                })
            }
        }
    }

    async fn pause(&self, pause: Duration) -> Result<(), Halt> {
        let rested = async { tokio::join!(self.lane.rest(), sleep(pause)) };
        unless_paused(&self.runtime, rested).await.map(drop)
    }

    fn halt_for(&self, error: Error) -> Halt {
        match error.kind() {
            ErrorKind::Setup | ErrorKind::Permanent => self.fail(error),
            _ => Halt::Lost(error.to_string()),
        }
    }

    fn fail(&self, cause: impl Display) -> Halt {
        self.runtime.fail(cause);
        Halt::Paused
    }
}

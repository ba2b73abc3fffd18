//! Starting a trigger's tasks, and the handle that steers them.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use handfast_coordinator::{Coordinator, Error};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::control::{Control, Phase};
use crate::runtime::Runtime;
use crate::settings::Settings;
use crate::state::State;
use crate::worker::Worker;
use crate::{Counts, Status, upkeep};

/// How long `start` waits for the consumers to open, so that it can report a refusal.
const OPENING_PATIENCE: Duration = Duration::from_secs(10);
/// How long a trigger that has stopped may take to tell the log.
const FAREWELL_TIMEOUT: Duration = Duration::from_secs(2);

/// Steers a trigger in this process. It is cheap to clone, and dropping it leaves the trigger
/// running.
#[derive(Clone)]
pub struct RunningTrigger {
    runtime: Arc<Runtime>,
    cut_off: CancellationToken,
}

impl RunningTrigger {
    pub(crate) async fn start(settings: Settings, coordinator: Coordinator) -> Result<Self, Error> {
        // This checks the transaction options. A transaction that enlists nothing costs nothing.
        coordinator.begin_with(&settings.options)?.rollback().await;
        let control = Control::new(settings.is_enabled, settings.is_serial());
        let runtime = Arc::new(Runtime {
            state: State::open(&coordinator, &settings).await?,
            control: watch::Sender::new(control),
            counts: Default::default(),
            floor: Default::default(),
            settings,
            coordinator,
        });
        let running = Self {
            runtime,
            cut_off: CancellationToken::new(),
        };
        // If this future is dropped, nobody has the handle that could stop the trigger.
        let abandoned = running.cut_off.clone().drop_guard();
        let (opening, mut opened) = mpsc::channel(1);
        tokio::spawn(running.clone().supervise(opening));
        let _ = timeout(OPENING_PATIENCE, opened.recv()).await;
        if let Status::Failed(_) = running.status() {
            running.wait().await?;
        }
        abandoned.disarm();
        Ok(running)
    }

    /// Each worker drops its clone of `opening` when it has tried to open its consumer.
    async fn supervise(self, opening: mpsc::Sender<()>) {
        let runtime = &self.runtime;
        let mut workers = JoinSet::new();
        let run = async {
            upkeep::tend_turn(runtime).await;
            let places = runtime.settings.sources.iter();
            let places = places.flat_map(|place| vec![place; runtime.settings.workers()]);
            for (id, (broker, source)) in places.enumerate() {
                let worker = Worker::new(runtime.clone(), id, broker.clone(), source.clone());
                workers.spawn(worker.run(opening.clone()));
            }
            drop(opening);
            let all_ended = async {
                while let Some(ended) = workers.join_next().await {
                    ended.unwrap_or_else(|error| runtime.fail(error));
                }
            };
            tokio::select! {
                () = all_ended => {}
                () = upkeep::run(runtime) => {}
            }
        };
        self.cut_off.run_until_cancelled(run).await;
        workers.shutdown().await;
        runtime.enter(Phase::Stopping);
        let _ = timeout(FAREWELL_TIMEOUT, upkeep::farewell(runtime)).await;
        (runtime.control).send_modify(|control| control.is_finished = true);
    }

    /// What the trigger is doing.
    pub fn status(&self) -> Status {
        self.runtime.control.borrow().status()
    }

    /// What the trigger has done since it started.
    pub fn counts(&self) -> Counts {
        *self.runtime.counts.lock()
    }

    /// Finishes the transactions in flight, gives every other message back, and takes no more
    /// until [`resume`](Self::resume). Other replicas carry on.
    pub async fn suspend(&self) {
        self.runtime
            .enter(Phase::Suspended("the application asked"));
        let is_over = |control: &Control| {
            control.busy == 0 || control.is_finished || control.phase == Phase::Running
        };
        self.runtime.until(is_over).await;
    }

    /// Takes messages again: after a suspension, or for the first time if it was not enabled.
    pub fn resume(&self) {
        self.runtime.enter(Phase::Running);
    }

    /// Finishes the transactions in flight, gives every other message back, and stops. Handlers
    /// that still run at `deadline` are cancelled and roll back. Call it before the coordinator's
    /// `shutdown`. It fails as [`wait`](Self::wait) does.
    pub async fn shutdown(&self, deadline: Duration) -> Result<Counts, Error> {
        self.runtime.enter(Phase::Stopping);
        if timeout(deadline, self.wait()).await.is_err() {
            self.cut_off.cancel();
        }
        self.wait().await
    }

    /// Waits until the trigger has stopped. It fails if a mistake in the set-up stopped it.
    pub async fn wait(&self) -> Result<Counts, Error> {
        self.runtime.until(|control| control.is_finished).await;
        match self.status() {
            Status::Failed(cause) => Err(Error::Config(format!(
                "trigger {} stopped: {cause}",
                self.runtime.name()
            ))),
            _ => Ok(self.counts()),
        }
    }
}

impl fmt::Debug for RunningTrigger {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RunningTrigger")
            .field("name", &self.runtime.name())
            .field("status", &self.status())
            .finish()
    }
}

//! Pauses one worker at each step of a commit path, strikes, and checks what is left.

use std::collections::HashSet;
use std::path::Path;
use std::sync::LazyLock;
use std::thread::available_parallelism;
use std::time::Duration;

use futures_util::future::join_all;
use handfast_chaos::orders::{DATABASE, Layout, Orders, Tally};
use handfast_chaos::servers::process::Signal;
use handfast_chaos::steps::{Call, Moment, Step};
use handfast_chaos::{Result, Worker, eventually, eventually_some};
use tokio::sync::Semaphore;

/// One goes through before the fault, one meets it, and one comes after.
const ORDERS: usize = 3;
/// Longer than the default lease.
const FREEZE: Duration = Duration::from_secs(4);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CommitPath {
    OnePhase,
    TwoPhase,
    LastResource,
}

/// A paused worker for each step of one commit path. The steps are those that a worker reports
/// when nothing stops it.
pub struct Trials(Vec<Trial>);

struct Trial {
    step: Step,
    has_table: bool,
    is_built_in_broker: bool,
    orders: Orders,
    victim: Worker,
}

impl Trials {
    /// Fails unless `layout` leads to `path`.
    pub async fn pause(layout: &Layout, path: CommitPath) -> Self {
        let steps = steps_of(layout).await;
        let has = |call| steps.iter().any(|step| step.call == call);
        let taken = match (has(Call::Prepare), has(Call::CommitWithDecision)) {
            (false, _) => CommitPath::OnePhase,
            (true, false) => CommitPath::TwoPhase,
            (true, true) => CommitPath::LastResource,
        };
        assert_eq!(taken, path, "{steps:?}");
        Self(
            join_all(
                steps
                    .into_iter()
                    .map(|step| Trial::pause(layout, path, step)),
            )
            .await,
        )
    }

    /// SIGKILL. A process with no traffic must resolve the branches.
    pub async fn kill_the_workers(self) {
        self.kill_the_workers_and(async {}).await;
    }

    /// The same, with `restart` crashing and restarting servers right after the kill.
    pub async fn kill_the_workers_and(mut self, restart: impl Future<Output = ()>) {
        for trial in &mut self.0 {
            trial.victim.kill().await.unwrap();
        }
        restart.await;
        join_all(self.0.into_iter().map(Trial::recover_from_kill)).await;
    }

    /// SIGSTOP past the lease while others take over, then SIGCONT.
    pub async fn freeze_the_workers(self) {
        join_all(self.0.into_iter().map(Trial::freeze_and_wake)).await;
    }

    /// `restart` crashes and restarts servers. Each worker must finish the job by itself.
    pub async fn kill_the_servers(self, restart: impl Future<Output = ()>) {
        restart.await;
        join_all(self.0.into_iter().map(Trial::carry_on)).await;
    }
}

/// Each test has a process for each step. If they all started at once on a small machine, some
/// would wait longer for the CPU than a process waits for a server's answer.
async fn in_turn<T>(start: impl Future<Output = Result<T>>) -> Result<T> {
    static TURNS: LazyLock<Semaphore> =
        LazyLock::new(|| Semaphore::new(4 * available_parallelism().unwrap().get()));
    let _turn = TURNS.acquire().await.unwrap();
    start.await
}

async fn ready(spawn: impl FnOnce() -> Result<Worker>) -> Worker {
    let start = async {
        let worker = spawn()?;
        worker.says("ready").await?;
        Ok(worker)
    };
    in_turn(start).await.unwrap()
}

async fn place(layout: &Layout, count: usize) -> Orders {
    let program = Path::new(env!("CARGO_BIN_EXE_handfast"));
    in_turn(Orders::place(program, layout, count))
        .await
        .unwrap()
}

async fn steps_of(layout: &Layout) -> Vec<Step> {
    let orders = place(layout, 1).await;
    let mut worker = ready(|| orders.relay(&["--trace"])).await;
    worker.succeeds().await.unwrap();
    let steps: Vec<Step> = worker
        .lines("step ")
        .iter()
        .map(|step| step.parse().unwrap())
        .collect();
    assert!(steps.len() >= 6, "{steps:?}");
    steps
}

/// How many branches are prepared while a worker is paused at `step`.
fn prepared_at(path: CommitPath, step: &Step) -> usize {
    let (prepares, is_after) = match path {
        CommitPath::OnePhase => return 0,
        CommitPath::LastResource => (1, usize::from(step.moment == Moment::After)),
        CommitPath::TwoPhase => (2, usize::from(step.moment == Moment::After)),
    };
    match step.call {
        Call::Prepare => prepares - 1 + is_after,
        Call::CommitWithDecision => prepares,
        // Rows commit before messages.
        Call::Commit if step.resource == DATABASE => 2 - is_after,
        Call::Commit => 1 - is_after,
        _ => 0,
    }
}

impl Trial {
    async fn pause(layout: &Layout, path: CommitPath, step: Step) -> Self {
        let orders = place(layout, ORDERS).await;
        let victim =
            ready(|| orders.relay(&["--pause-at", &step.to_string(), "--skip", "1"])).await;
        victim.says("paused").await.unwrap();
        let prepared = orders.prepared().await.unwrap();
        assert_eq!(
            prepared.len(),
            prepared_at(path, &step),
            "{step}: {prepared:?} {}",
            victim.errors()
        );
        Self {
            step,
            has_table: layout.database.is_some(),
            is_built_in_broker: layout.broker.starts_with("postgres"),
            orders,
            victim,
        }
    }

    async fn recover_from_kill(self) {
        let survivor = ready(|| self.orders.bystander()).await;
        self.nothing_stays_prepared().await;
        drop(survivor);
        self.finishes(&mut ready(|| self.orders.relay(&[])).await)
            .await;
        self.each_order_took_effect_once().await;
    }

    async fn freeze_and_wake(mut self) {
        self.victim.signal(Signal::SIGSTOP);
        let (mut rival, ()) =
            tokio::join!(ready(|| self.orders.relay(&[])), tokio::time::sleep(FREEZE));
        self.nothing_stays_prepared().await;
        // Other brokers leave a frozen consumer its messages until its keep-alive runs out.
        if self.is_built_in_broker {
            self.finishes(&mut rival).await;
        }
        self.victim.signal(Signal::SIGCONT);
        self.resume().await;
        self.finishes(&mut rival).await;
        self.nothing_is_left_to_recover().await;
        self.each_order_took_effect_once().await;

        // So every report was true: a false "rolled back" would leave an order unclaimed.
        let reports = |outcome| [self.victim.lines(outcome), rival.lines(outcome)].concat();
        let (committed, unknown) = (reports("committed "), reports("unknown "));
        let claimed: HashSet<_> = committed.iter().collect();
        assert_eq!(
            claimed.len(),
            committed.len(),
            "{}: {committed:?}",
            self.step
        );
        let accounted_for: HashSet<_> = committed.iter().chain(&unknown).collect();
        assert_eq!(accounted_for.len(), ORDERS, "{}: {committed:?}", self.step);
    }

    async fn carry_on(mut self) {
        self.resume().await;
        self.nothing_is_left_to_recover().await;
        self.each_order_took_effect_once().await;
    }

    async fn resume(&mut self) {
        self.victim.write("\n").await.unwrap();
        let ended = self.victim.succeeds().await;
        ended.unwrap_or_else(|error| panic!("{}: {error}", self.step));
    }

    async fn finishes(&self, worker: &mut Worker) {
        let ended = worker.succeeds().await;
        ended.unwrap_or_else(|error| panic!("{}: {error}", self.step));
    }

    async fn nothing_stays_prepared(&self) {
        let what = format!("the branches left at {} to be resolved", self.step);
        let is_clear = async || {
            self.orders
                .prepared()
                .await
                .is_ok_and(|xids| xids.is_empty())
        };
        eventually(&what, is_clear).await;
    }

    /// A worker may exit just after a late prepare, which it leaves to the next sweep.
    async fn nothing_is_left_to_recover(&self) {
        let ended = in_turn(async { self.orders.run(["recover"])?.succeeds().await }).await;
        ended.unwrap_or_else(|error| panic!("{}: {error}", self.step));
    }

    async fn each_order_took_effect_once(&self) {
        let exactly_once = Tally {
            sent: ORDERS,
            stored: if self.has_table { ORDERS } else { 0 },
            forwarded: ORDERS,
            lost: 0,
            duplicated: 0,
        };
        assert_eq!(
            in_turn(self.orders.tally()).await.unwrap(),
            exactly_once,
            "{}",
            self.step
        );
        // The first scan after a restart may meet a dead connection.
        let prepared = eventually_some("a scan", async || self.orders.prepared().await.ok()).await;
        assert_eq!(prepared, [], "{}", self.step);
    }
}

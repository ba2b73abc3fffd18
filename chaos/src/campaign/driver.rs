//! One run from start to end: load and faults, then calm, then the verdict.

use std::fs;
use std::sync::Arc;
use std::time::Duration;

use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::bank::Order;
use super::checker::{Breach, check};
use super::cluster::{Cluster, Node};
use super::crew::{ELDER, MEMBERS, RECOVERER, Seat};
use super::history::{Activity, History, OrderHistory};
use super::observer::{Holdings, Letter, Observer};
use super::schedule::{Fault, Schedule};
use super::strike::strike;
use super::wire::{Command, Voice};
use super::{Campaign, Report, timeline};
use crate::{Error, PATIENCE, Result};

const TICK: Duration = Duration::from_millis(10);
/// After this long the schedule waits for the server, or a slow machine would never get to work.
const LONG_OUTAGE: Duration = Duration::from_secs(3);
/// How long no message must be handled before the servers are read.
const QUIET: Duration = Duration::from_millis(500);
/// How long nothing may move, once the faults have stopped, before what is missing counts as lost.
const CALM_PATIENCE: Duration = Duration::from_secs(45);
/// The same where the run is expected to fail.
const DOOMED_PATIENCE: Duration = Duration::from_secs(5);

struct Driver<'a> {
    campaign: &'a Campaign,
    cluster: Arc<Cluster>,
    observer: Arc<Observer>,
    crew: Vec<Seat>,
    history: History,
    activity: Activity,
    strikes: JoinSet<Result<(Option<Instant>, Fault)>>,
    random: Xoshiro256PlusPlus,
    began_at: Instant,
}

pub(super) async fn run(campaign: &Campaign) -> Result<Report> {
    if campaign.bug.is_some() && !campaign.broker.has_branches() {
        let mistake =
            "the planted bugs are in the XA protocol, so they need a broker that prepares";
        return Err(handfast_coordinator::Error::Config(mistake.into()).into());
    }
    fs::create_dir_all(&campaign.folder)?;
    let cluster = Arc::new(Cluster::start(campaign.broker, campaign.database).await?);
    let observer = Arc::new(Observer::set_up(cluster.urls(MEMBERS), campaign).await?);
    let mut crew = Vec::new();
    for index in 0..MEMBERS {
        crew.push(Seat::fill(campaign, &cluster, index).await?);
    }
    let mut driver = Driver {
        campaign,
        cluster,
        observer,
        crew,
        history: History {
            seed: campaign.seed,
            ..History::default()
        },
        activity: Activity::default(),
        strikes: JoinSet::new(),
        random: Xoshiro256PlusPlus::seed_from_u64(!campaign.seed),
        began_at: Instant::now(),
    };
    let mut holdings = Holdings::default();
    let report = driver.drive(&mut holdings).await;
    if campaign.keeps_evidence || !report.as_ref().is_ok_and(Report::is_clean) {
        driver.keep_evidence(&holdings, &report).await?;
    }
    report
}

impl Driver<'_> {
    async fn drive(&mut self, holdings: &mut Holdings) -> Result<Report> {
        self.warm_up().await?;
        let (observer, began_at) = (self.observer.clone(), self.began_at);
        let _sampling = AbortOnDropHandle::new(tokio::spawn(async move {
            observer.keep_sampling(began_at).await
        }));
        self.storm().await?;
        let calm_at = self.now();
        self.settle(holdings).await?;
        let settling = self.now() - calm_at;
        self.look_up_orders().await?;
        for index in 0..MEMBERS {
            for event in self.crew[index].dismiss().await? {
                self.history
                    .record(&mut self.activity, self.began_at.elapsed(), index, event);
            }
        }
        // A message in a branch that is still prepared would keep a queue from draining.
        if holdings.prepared.is_empty() {
            let drained =
                timeout(PATIENCE, self.observer.drain(false, &mut holdings.waiting)).await;
            match drained {
                Ok(drained) => drained?,
                Err(_) => (self.history.breakdowns).push("the queues would not drain".into()),
            }
        }
        let doubts = std::mem::take(&mut *self.observer.doubts.lock());
        let findings = check(&self.history, holdings);
        let report = Report::new(
            self.campaign,
            findings,
            holdings.log,
            &self.activity,
            &doubts,
            [calm_at, settling],
        );
        timeline::draw(&report, &self.activity, &doubts)?;
        Ok(report)
    }

    fn now(&self) -> Duration {
        self.began_at.elapsed()
    }

    /// The clock starts once money is moving.
    async fn warm_up(&mut self) -> Result<()> {
        while self.activity.handled.is_empty() {
            if self.now() > PATIENCE || !self.history.breakdowns.is_empty() {
                let cause = self.history.breakdowns.first().map_or("", String::as_str);
                return Err(Error::TimedOut(format!("the first transfer. {cause}")));
            }
            self.publish().await;
            self.tick().await?;
        }
        self.began_at = Instant::now();
        self.activity.restart_clock();
        Ok(())
    }

    async fn storm(&mut self) -> Result<()> {
        let mut schedule = Schedule::of(self.campaign);
        let mut next = schedule.deal();
        let (mut all_up_at, mut postponed) = (Duration::ZERO, Duration::ZERO);
        while !self.has_had_enough() {
            if self.now() > self.activity.last_handled + PATIENCE {
                self.history
                    .breakdowns
                    .push(format!("no message was handled for {PATIENCE:?}"));
                break;
            }
            if !self.cluster.nodes.values().any(Node::is_struck) {
                all_up_at = self.now();
            }
            if self.now() > all_up_at + LONG_OUTAGE {
                postponed = postponed.max(self.now().saturating_sub(next.0));
            } else if next.0 + postponed <= self.now() {
                let (_, fault) = std::mem::replace(&mut next, schedule.deal());
                self.inject(fault).await;
            }
            self.publish().await;
            self.tick().await?;
        }
        for seat in &mut self.crew {
            seat.command(Command::Disarm).await;
        }
        while !self.strikes.is_empty() {
            self.tick().await?;
        }
        for link in self.cluster.nodes.values().flat_map(|node| &node.links) {
            link.disarm();
        }
        Ok(())
    }

    fn has_had_enough(&self) -> bool {
        self.now() >= self.campaign.duration
            && self.activity.handled.iter().sum::<u64>() >= self.campaign.messages
            && self.activity.faults.len() as u64 >= self.campaign.faults
    }

    async fn inject(&mut self, fault: Fault) {
        match fault {
            Fault::Signal(member, blow) => {
                self.crew[member].strike(blow);
                self.activity.faults.push((self.now(), fault));
            }
            Fault::Inside(member, affliction) => {
                self.crew[member].command(Command::Suffer(affliction)).await
            }
            _ => {
                let (cluster, observer) = (self.cluster.clone(), self.observer.clone());
                self.strikes
                    .spawn(async move { Ok((strike(&fault, &cluster, &observer).await?, fault)) });
            }
        }
    }

    /// Gives each idle worker an order, while the queues have room.
    async fn publish(&mut self) {
        let largest = self.campaign.mode.batch().max(5);
        for seat in self.crew[..RECOVERER]
            .iter_mut()
            .filter(|seat| seat.is_idle())
        {
            if !self.activity.has_room(10 * largest) {
                return;
            }
            let last = self.history.orders.last_key_value();
            let first = last.map_or(1, |(_, last)| last.order.transfers.end);
            let order = Order {
                transfers: first..first + self.random.random_range(1..=largest as i64),
                has_row: self.random.random_bool(0.75),
            };
            let history = OrderHistory {
                order: order.clone(),
                id: None,
                claims: Vec::new(),
            };
            self.history.orders.insert(first, history);
            seat.order = Some(first);
            seat.command(Command::Publish(order)).await;
        }
    }

    async fn tick(&mut self) -> Result<()> {
        sleep(TICK).await;
        let now = self.now();
        for (index, seat) in self.crew.iter_mut().enumerate() {
            for event in seat
                .tend(self.campaign, &self.cluster, &mut self.history.breakdowns)
                .await?
            {
                self.history.record(&mut self.activity, now, index, event);
            }
        }
        while let Some(struck) = self.strikes.try_join_next() {
            if let (Some(fired_at), fault) = struck.map_err(std::io::Error::other)?? {
                self.activity.faults.push((fired_at - self.began_at, fault));
            }
        }
        if self.activity.memory.len() as u64 <= now.as_secs() {
            self.activity.memory.extend(self.crew[ELDER].memory());
        }
        Ok(())
    }

    /// Reads the servers until nothing is missing, or nothing has moved for a long time.
    async fn settle(&mut self, holdings: &mut Holdings) -> Result<()> {
        let patience = if self.campaign.bug.is_some() {
            DOOMED_PATIENCE
        } else {
            CALM_PATIENCE
        };
        let since = self.now();
        let mut read_at = Duration::ZERO;
        loop {
            self.tick().await?;
            let last_handled = self.activity.last_handled;
            let is_overdue = self.now() > last_handled.max(since) + patience;
            let is_quiet = self.crew.iter().all(Seat::is_idle)
                && self.now() > last_handled.max(read_at) + QUIET;
            if !is_quiet && !is_overdue {
                continue;
            }
            let read = timeout(PATIENCE, self.observer.read(holdings)).await;
            read.map_err(|_| Error::TimedOut("the servers' data".into()))??;
            read_at = self.now();
            self.tick().await?;
            let has_moved = self.activity.last_handled != last_handled;
            if !has_moved && (is_overdue || !check(&self.history, holdings).is_unsettled()) {
                return Ok(());
            }
        }
    }

    /// Asks the log about each order whose publisher never got an answer, as its user would.
    async fn look_up_orders(&mut self) -> Result<()> {
        let unanswered = self.history.orders.iter();
        let unanswered =
            unanswered.filter(|(_, it)| it.claims.iter().all(|(voice, _)| *voice != Voice::Commit));
        let mut unanswered: Vec<_> = unanswered
            .filter_map(|(&order, it)| Some((order, it.id?)))
            .collect();
        let deadline = self.now() + PATIENCE;
        while !(unanswered.is_empty() && self.crew.iter().all(Seat::is_idle))
            && self.now() < deadline
        {
            for seat in self.crew.iter_mut().filter(|seat| seat.is_idle()) {
                let Some((order, id)) = unanswered.pop() else {
                    break;
                };
                seat.order = Some(order);
                seat.command(Command::LookUp { order, id }).await;
            }
            self.tick().await?;
        }
        Ok(())
    }

    /// Tells a message that a server hides until its next start from one that is gone.
    async fn read_after_restart(&self) -> Result<(Vec<String>, Vec<Letter>)> {
        for node in self.cluster.nodes.values() {
            node.crash(Duration::ZERO, || {}).await?;
        }
        let mut holdings = Holdings::default();
        while self.observer.read(&mut holdings).await.is_err() {
            sleep(QUIET).await;
        }
        self.observer.drain(false, &mut holdings.dead).await?;
        Ok((holdings.prepared, holdings.dead))
    }

    async fn keep_evidence(&self, holdings: &Holdings, report: &Result<Report>) -> Result<()> {
        let write =
            |name: &str, contents: String| fs::write(self.campaign.folder.join(name), contents);
        let verdict = match report {
            Ok(report) => format!("{report}\n\n{:#?}\n", report.findings.breaches),
            Err(error) => format!("{error}\n{}\n", self.campaign.command()),
        };
        write("report.txt", verdict)?;
        let faults = self
            .activity
            .faults
            .iter()
            .map(|(at, fault)| format!("{at:.3?} {fault:?}\n"));
        write("faults.txt", faults.collect())?;
        write(
            "history.json",
            serde_json::to_string(&self.history).map_err(std::io::Error::from)?,
        )?;
        write(
            "data.json",
            serde_json::to_string(holdings).map_err(std::io::Error::from)?,
        )?;
        let decisions = self.observer.dump_log().await;
        write(
            "decisions.txt",
            decisions.unwrap_or_else(|error| error.to_string()),
        )?;
        for (index, seat) in self.crew.iter().enumerate() {
            write(&format!("member-{index}.log"), seat.errors())?;
        }
        let is_missing = |report: &Report| report.findings.count(Breach::Lost) > 0;
        if report.as_ref().is_ok_and(is_missing) && self.campaign.bug.is_none() {
            let hidden = timeout(PATIENCE, self.read_after_restart()).await;
            write("after-restart.txt", format!("{hidden:#?}\n"))?;
        }
        for (role, node) in &self.cluster.nodes {
            write(&format!("{}.log", role.name()), node.log().await)?;
        }
        Ok(())
    }
}

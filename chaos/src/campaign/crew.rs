//! The campaign's processes, each replaced as soon as it dies.

use std::time::Duration;

use nix::sys::signal::Signal;
use serde::Serialize;
use tokio::time::Instant;

use super::cluster::Cluster;
use super::wire::{Affliction, Blow, Briefing, Command, Event};
use super::{Campaign, LEASE, MEMBER_COMMAND};
use crate::{Result, Worker};

/// The worker that is never killed, so that a leak would show in its memory.
pub(super) const ELDER: usize = 0;
/// The member that only recovers. Those before it are workers.
pub(super) const RECOVERER: usize = 3;
pub(super) const MEMBERS: usize = RECOVERER + 1;

const FREEZE: Duration = LEASE.saturating_mul(2);

pub(super) struct Seat {
    index: usize,
    process: Worker,
    thaws_at: Option<Instant>,
    /// The order that it is busy with.
    pub(super) order: Option<i64>,
    /// What the processes before this one wrote to standard error.
    earlier_errors: String,
}

impl Seat {
    pub(super) async fn fill(campaign: &Campaign, cluster: &Cluster, index: usize) -> Result<Self> {
        let mut command = tokio::process::Command::new(&campaign.program);
        command.arg(MEMBER_COMMAND).env("RUST_BACKTRACE", "0");
        let mut seat = Self {
            index,
            process: Worker::spawn(&mut command)?,
            thaws_at: None,
            order: None,
            earlier_errors: String::new(),
        };
        let briefing = Briefing {
            urls: cluster.urls(index),
            seed: campaign.seed,
            mode: campaign.mode,
            bug: campaign.bug,
            is_worker: index != RECOVERER,
        };
        seat.write(&briefing).await;
        Ok(seat)
    }

    async fn write(&mut self, line: &impl Serialize) {
        if let Ok(line) = serde_json::to_string(line) {
            // A process that has died is noticed by its output.
            let _ = self.process.write(line + "\n").await;
        }
    }

    pub(super) async fn command(&mut self, command: Command) {
        self.write(&command).await;
    }

    pub(super) fn is_idle(&self) -> bool {
        self.order.is_none() && self.thaws_at.is_none()
    }

    pub(super) fn strike(&mut self, blow: Blow) {
        self.process.signal(blow.signal());
        self.note(blow);
    }

    fn note(&mut self, blow: Blow) {
        if blow == Blow::Freeze {
            self.thaws_at = Some(Instant::now() + FREEZE);
        }
    }

    /// Returns what the process has said. One that has died is replaced, and if no signal ended
    /// it, its last words go to `breakdowns`.
    pub(super) async fn tend(
        &mut self,
        campaign: &Campaign,
        cluster: &Cluster,
        breakdowns: &mut Vec<String>,
    ) -> Result<Vec<Event>> {
        let has_ended = self.process.has_ended();
        let events = self.events();
        if self.thaws_at.take_if(|at| *at <= Instant::now()).is_some() {
            self.process.signal(Signal::SIGCONT);
        }
        if has_ended {
            if let Some(code) = self.process.exit_code().await? {
                let errors = self.process.errors();
                let last_words = errors.lines().last().unwrap_or_default();
                breakdowns.push(format!(
                    "member {} exited with {code}: {last_words}",
                    self.index
                ));
            }
            let earlier_errors = self.errors() + "--- replaced ---\n";
            *self = Self {
                earlier_errors,
                ..Self::fill(campaign, cluster, self.index).await?
            };
        }
        Ok(events)
    }

    fn events(&mut self) -> Vec<Event> {
        // A kill can cut the last line short.
        let lines = self.process.take_lines().into_iter();
        let events: Vec<Event> = lines
            .filter_map(|line| serde_json::from_str(&line).ok())
            .collect();
        for event in &events {
            match event {
                Event::Done { order } => drop(self.order.take_if(|busy| busy == order)),
                Event::Suffered(Affliction::AtStep(_, blow)) => self.note(*blow),
                _ => {}
            }
        }
        events
    }

    /// Ends the process for good, and returns its last events.
    pub(super) async fn dismiss(&mut self) -> Result<Vec<Event>> {
        self.process.kill().await?;
        Ok(self.events())
    }

    pub(super) fn errors(&self) -> String {
        self.earlier_errors.clone() + &self.process.errors() + "\n"
    }

    /// Resident memory in KiB, where the system has `/proc`.
    pub(super) fn memory(&self) -> Option<u64> {
        let status =
            std::fs::read_to_string(format!("/proc/{}/status", self.process.id()?)).ok()?;
        let line = status
            .lines()
            .find_map(|line| line.strip_prefix("VmRSS:"))?;
        line.split_whitespace().next()?.parse().ok()
    }
}

//! What a run found, in figures and in words.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use super::checker::{Breach, Findings};
use super::history::Activity;
use super::observer::{Doubts, LogRows};
use super::{Campaign, name_of};

const BREACHES: [(Breach, &str); 11] = [
    (Breach::Lost, "lost"),
    (Breach::Duplicated, "duplicated"),
    (Breach::Torn, "torn transactions"),
    (Breach::WrongBalance, "wrong balances"),
    (Breach::SeenEarly, "seen before their rows"),
    (Breach::FalseOutcome, "false outcomes"),
    (Breach::LeftPrepared, "left prepared"),
    (Breach::LeftWaiting, "left in a queue"),
    (Breach::LeftInLog, "left in the log"),
    (Breach::Damaged, "heuristic damage"),
    (Breach::Breakdown, "breakdowns"),
];

/// The result of a [`Campaign`]. It displays as a summary.
#[derive(Clone, Debug)]
pub struct Report {
    /// The checker's verdict.
    pub findings: Findings,
    /// How often each kind of fault fired.
    pub faults: BTreeMap<String, u64>,
    /// How often each protocol step was passed, and how often a kill or a freeze struck there.
    pub steps: BTreeMap<String, [u64; 2]>,
    pub(super) campaign: Campaign,
    log: LogRows,
    /// How long the faults lasted, and how long it then took until all was at rest.
    phases: [Duration; 2],
    /// How long each branch stayed in doubt, shortest first.
    doubts: Vec<Duration>,
    /// The elder worker's peak in each third of the run, in KiB.
    memory: Vec<u64>,
}

impl Report {
    pub(super) fn new(
        campaign: &Campaign,
        findings: Findings,
        log: LogRows,
        activity: &Activity,
        doubts: &Doubts,
        phases: [Duration; 2],
    ) -> Self {
        let mut faults = BTreeMap::new();
        for (_, fault) in &activity.faults {
            *faults.entry(fault.name()).or_default() += 1;
        }
        let mut doubts = doubts.spans.clone();
        doubts.sort();
        let thirds = activity
            .memory
            .chunks(activity.memory.len().div_ceil(3).max(1));
        Self {
            findings,
            faults,
            steps: activity.steps.clone(),
            campaign: campaign.clone(),
            log,
            phases,
            doubts,
            memory: thirds
                .filter_map(|third| third.iter().max().copied())
                .collect(),
        }
    }

    /// Whether every guarantee held.
    pub fn is_clean(&self) -> bool {
        self.findings.breaches.is_empty()
    }

    /// How many faults fired.
    pub fn fault_count(&self) -> u64 {
        self.faults.values().sum()
    }

    /// The SVG file that shows throughput, faults and branches in doubt over time.
    pub fn timeline(&self) -> PathBuf {
        self.campaign.folder.join("timeline.svg")
    }

    pub(super) fn title(&self) -> String {
        let Campaign {
            broker,
            database,
            seed,
            ..
        } = self.campaign;
        format!(
            "broker {}, database {}, seed {seed}",
            name_of(broker),
            name_of(database)
        )
    }

    fn figures(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Findings {
            messages,
            outcomes,
            dead_letters,
            money,
            ..
        } = &self.findings;
        let dead: Vec<_> = dead_letters
            .iter()
            .map(|(fault, count)| format!("{count} {fault}"))
            .collect();
        let LogRows { aborts, kept, .. } = self.log;
        writeln!(
            f,
            "\nMessages:     {messages} accepted; {outcomes} reported outcomes checked"
        )?;
        writeln!(
            f,
            "Dead letters: {}",
            if dead.is_empty() {
                "none".into()
            } else {
                dead.join(", ")
            }
        )?;
        writeln!(f, "Money:        adds up to {money}")?;
        writeln!(
            f,
            "Log:          keeps {aborts} abort rows and {kept} commit rows"
        )?;
        if let Some(longest) = self.doubts.last() {
            let (count, median) = (self.doubts.len(), self.doubts[self.doubts.len() / 2]);
            writeln!(
                f,
                "In doubt:     {count} branches, for {median:.1?} at the median and {longest:.1?} at most"
            )?;
        }
        writeln!(
            f,
            "Recovery:     at rest {:.1?} after the last fault healed",
            self.phases[1]
        )?;
        if !self.memory.is_empty() {
            let peaks: Vec<_> = self
                .memory
                .iter()
                .map(|peak| (peak / 1024).to_string())
                .collect();
            writeln!(
                f,
                "Memory:       {} MiB at most in each third, in the worker that is never killed",
                peaks.join(", ")
            )?;
        }
        Ok(())
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "{} faults fired in {:.0?}:",
            self.fault_count(),
            self.phases[0]
        )?;
        for (fault, count) in &self.faults {
            writeln!(f, "  {fault:<34} {count:>8}")?;
        }
        writeln!(f, "\n{:<36} {:>8} {:>8}", "Steps:", "passed", "struck")?;
        for (step, [passed, struck]) in &self.steps {
            writeln!(f, "  {step:<34} {passed:>8} {struck:>8}")?;
        }
        self.figures(f)?;
        writeln!(f, "Timeline:     {}\n", self.timeline().display())?;
        for (breach, label) in BREACHES {
            write!(f, "  {label:<34} {:>8}", self.findings.count(breach))?;
            match self
                .findings
                .breaches
                .get(&breach)
                .and_then(|cases| cases.first())
            {
                Some(case) => writeln!(f, "   {case}")?,
                None => writeln!(f)?,
            }
        }
        if self.is_clean() {
            return write!(f, "\nPassed: {}.", self.title());
        }
        let (folder, command) = (self.campaign.folder.display(), self.campaign.command());
        write!(
            f,
            "\nFAILED. The evidence is in {folder}. To repeat the schedule:\n  {command}"
        )
    }
}

//! What an operator's change would do, and whether it is allowed.
//!
//! No change deletes or overwrites a decision. A deleted commit row would let recovery abort a
//! branch that turns up later, and report that as certain.

use serde::Serialize;

use super::show::{LOG_SUBJECT, by_id};
use super::survey::{Held, Subject, Survey};
use super::{Admin, BranchState, Decision, State, foreign, refusal};
use crate::log::Dossier;
use crate::protocol::{Verdict, judge};
use crate::{Error, TransactionId};

/// A change that automation must not make. Ids are as for [`Admin::show`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Action {
    /// Finish these transactions' prepared branches this way. A commit that no row calls for
    /// needs force.
    Resolve(Vec<String>, Decision),
    /// Clear these transactions' heuristic damage, stop waiting for their branches on resources
    /// that are gone, and let go of rows that were kept for an unknown outcome. Giving up on a
    /// resource that is only down needs force.
    Forget(Vec<String>),
    /// Declare that a restored or failed-over log has lost no decision that still matters. It
    /// needs force while a resource does not answer.
    ConfirmLog,
    /// Declare that the log was restored, where it cannot notice that by itself.
    DistrustLog,
    /// Make a cloned log a log of its own. It needs force if no move has been noticed.
    NewLogId,
}

/// An [`Action`] that is allowed, for [`Admin::apply`].
#[derive(Clone, Debug, Serialize)]
pub struct Plan {
    /// What will happen, in plain words.
    pub consequences: Vec<String>,
    #[serde(skip)]
    pub(super) action: Action,
    #[serde(skip)]
    pub(super) force: bool,
}

pub(super) struct Step {
    pub(super) subject: String,
    pub(super) branches: Vec<String>,
    pub(super) deed: Deed,
    pub(super) consequences: Vec<String>,
}

pub(super) enum Deed {
    Decide(TransactionId, Decision, Vec<Held>),
    FinishForeign(Decision, Vec<Held>),
    Forget {
        id: TransactionId,
        damaged: Vec<String>,
        written_off: Vec<String>,
    },
    ForgetForeign(Vec<Held>),
    Trust(Vec<i64>),
    Distrust,
    NewId,
}

impl Deed {
    /// Its name in the audit table.
    pub(super) fn name(&self) -> &'static str {
        match self {
            Self::Decide(_, decision, _) | Self::FinishForeign(decision, _) => verb(*decision),
            Self::Forget { .. } | Self::ForgetForeign(_) => "forget",
            Self::Trust(_) => "confirm",
            Self::Distrust => "distrust",
            Self::NewId => "new-id",
        }
    }
}

fn verb(decision: Decision) -> &'static str {
    match decision {
        Decision::Commit => "commit",
        Decision::Abort => "rollback",
    }
}

impl Admin {
    /// Works out what `action` would do, and changes nothing. A refusal is [`Error::Invalid`].
    pub async fn plan(&self, action: Action, force: bool) -> Result<Plan, Error> {
        let (_, steps) = self.steps(&action, force).await?;
        let consequences = steps.into_iter().flat_map(|step| step.consequences);
        Ok(Plan {
            consequences: consequences.collect(),
            action,
            force,
        })
    }

    pub(super) async fn steps(
        &self,
        action: &Action,
        force: bool,
    ) -> Result<(Survey, Vec<Step>), Error> {
        let (survey, ids) = match action {
            Action::Resolve(texts, _) | Action::Forget(texts) => self.find(texts).await?,
            Action::ConfirmLog | Action::DistrustLog | Action::NewLogId => {
                (self.survey(&[]).await, vec![LOG_SUBJECT.to_owned()])
            }
        };
        survey.books()?;
        let (subjects, mut steps) = (by_id(&survey), Vec::new());
        for id in ids {
            let mut planner = Planner {
                survey: &survey,
                id: &id,
                force,
                consequences: Vec::new(),
            };
            let deed = match (action, subjects.get(id.as_str())) {
                (Action::ConfirmLog, _) => planner.confirm_log(),
                (Action::DistrustLog, _) => {
                    planner.say("until it is confirmed, recovery rolls back no undecided transaction of a process that has started by now");
                    Ok(Deed::Distrust)
                }
                (Action::NewLogId, _) => planner.new_log_id(),
                (Action::Resolve(_, decision), Some(subject)) if !subject.held.is_empty() => {
                    planner.resolve(subject, *decision).await
                }
                (Action::Forget(_), Some(subject)) => planner.forget(subject),
                (_, subject) => planner.refuse(match subject {
                    Some(subject) => {
                        format!("no branch of it is in reach: {}", subject.case.explanation)
                    }
                    None => "no branch of it is in reach".into(),
                }),
            }?;
            let held = subjects
                .get(id.as_str())
                .map_or(&[][..], |subject| &subject.held);
            steps.push(Step {
                branches: held
                    .iter()
                    .map(|held| foreign::name(&held.prepared.id))
                    .collect(),
                deed,
                consequences: planner.consequences,
                subject: id,
            });
        }
        Ok((survey, steps))
    }
}

struct Planner<'a> {
    survey: &'a Survey,
    id: &'a str,
    force: bool,
    consequences: Vec<String>,
}

impl Planner<'_> {
    fn say(&mut self, consequence: impl AsRef<str>) {
        let line = format!("{}: {}", self.id, consequence.as_ref());
        self.consequences.push(line);
    }

    fn refuse<T>(&self, reason: impl AsRef<str>) -> Result<T, Error> {
        refusal(format!("{}: {}", self.id, reason.as_ref()))
    }

    fn needs_force(&mut self, risk: &str) -> Result<(), Error> {
        if !self.force {
            return self.refuse(format!("{risk}; if you are sure, add --force"));
        }
        self.say(risk);
        Ok(())
    }

    fn silent_server(&self) -> Option<String> {
        Some(self.survey.overview.errors().next()?.0)
    }

    async fn resolve(&mut self, subject: &Subject, decision: Decision) -> Result<Deed, Error> {
        // A clone's rows still speak for the branches that were cloned with it.
        let row = (subject.dossier.as_ref()).and_then(|dossier| dossier.standing.facts().row);
        if let Some(row) = row.filter(|row| row.decision != decision) {
            return self.refuse(contradiction(row.decision));
        }
        let ours = (subject.dossier.as_ref()).filter(|_| subject.case.state != State::Foreign);
        if row.is_none() {
            match ours {
                Some(dossier) => self.check_undecided(dossier, decision)?,
                None => self.check_foreign(subject, decision).await?,
            }
            self.check_reach(decision)?;
        }
        let does = match decision {
            Decision::Commit => "commits",
            Decision::Abort => "rolls back",
        };
        self.say(format!("{does} on {}, for good", places(&subject.held)));
        let held = subject.held.clone();
        Ok(match ours {
            Some(dossier) => Deed::Decide(dossier.standing.id, decision, held),
            None => Deed::FinishForeign(decision, held),
        })
    }

    fn check_undecided(&mut self, dossier: &Dossier, decision: Decision) -> Result<(), Error> {
        let facts = dossier.standing.facts();
        let has_ended = facts.owner.is_some_and(|owner| owner.has_acknowledged);
        match (judge(facts), decision) {
            // Until it has tried to write a commit row, an owner may roll back without asking.
            (Verdict::Wait, Decision::Commit) => {
                return self.refuse("its owner is alive, and may be rolling it back");
            }
            (Verdict::ProposeAbort, Decision::Commit) if has_ended => {
                return self.refuse("its owner ended it without a commit, and told its caller so");
            }
            (Verdict::Wait, Decision::Abort) => {
                self.say("its owner is alive, and will be told that it rolled back");
            }
            (Verdict::AskOperator | Verdict::HandsOff, Decision::Abort) => self
                .say("if the log lost its commit row, another branch may have committed already"),
            _ => {}
        }
        Ok(())
    }

    async fn check_foreign(&mut self, subject: &Subject, decision: Decision) -> Result<(), Error> {
        // A plain name can be used again; an xid cannot.
        if subject.held.iter().any(|held| held.xid().is_some()) {
            let earlier = self.survey.books()?.log.audit(self.id).await;
            let other = match decision {
                Decision::Commit => Decision::Abort,
                Decision::Abort => Decision::Commit,
            };
            if (earlier.map_err(Error::Log)?.iter()).any(|record| record.action == verb(other)) {
                return self.refuse(contradiction(other));
            }
        }
        self.say(format!(
            "it is not this log's ({}); if its manager decided otherwise, the data will be inconsistent",
            subject.case.manager
        ));
        Ok(())
    }

    /// With no row, the scans are all that is known of the transaction's branches.
    fn check_reach(&mut self, decision: Decision) -> Result<(), Error> {
        match (decision, self.silent_server()) {
            (Decision::Commit, Some(server)) => self.refuse(format!(
                "{server} did not answer, and may hold a branch that must commit with the others"
            )),
            (Decision::Commit, None) => self.needs_force(
                "nothing shows that all its branches were prepared, so part of its work may be missing",
            ),
            (Decision::Abort, Some(server)) => {
                self.say(format!("{server} did not answer, and may hold another branch"));
                Ok(())
            }
            (Decision::Abort, None) => Ok(()),
        }
    }

    fn forget(&mut self, subject: &Subject) -> Result<Deed, Error> {
        let Some(dossier) =
            (subject.dossier.as_ref()).filter(|_| subject.case.state != State::Foreign)
        else {
            self.say(format!(
                "erases the record of a heuristic outcome on {}; a branch that is still prepared stays",
                places(&subject.held)
            ));
            return Ok(Deed::ForgetForeign(subject.held.clone()));
        };
        let mut written_off = Vec::new();
        for branch in &subject.case.branches {
            let name = &branch.resource;
            match branch.state {
                BranchState::Damaged => self.say(format!(
                    "clears the record of damage on {name}; this repairs no data"
                )),
                BranchState::Unknown => {
                    let resources = &self.survey.overview.resources;
                    if (resources.iter()).any(|known| known.name == *name && known.error.is_some())
                    {
                        self.needs_force(&format!("{name} is configured, and may only be down"))?;
                    }
                    self.say(format!(
                        "stops waiting for {name}, and commits the other branches without it; \
                         if {name} comes back with the branch, recovery still commits it"
                    ));
                    written_off.push(name.clone());
                }
                BranchState::Prepared | BranchState::Finished => {}
            }
        }
        if dossier.is_kept {
            self.say("lets its row expire; a look-up then answers \"no record\"");
        }
        if self.consequences.is_empty() {
            return self.refuse(format!(
                "there is nothing to forget: {}",
                subject.case.explanation
            ));
        }
        Ok(Deed::Forget {
            id: dossier.standing.id,
            damaged: dossier.damaged.clone(),
            written_off,
        })
    }

    fn confirm_log(&mut self) -> Result<Deed, Error> {
        let survey = self.survey;
        let suspects = &survey.books()?.owners.suspects;
        if suspects.is_empty() {
            return self.refuse("it is trusted already");
        }
        if let Some(server) = self.silent_server() {
            self.needs_force(&format!(
                "{server} did not answer, so recovery will roll back its undecided branches unseen"
            ))?;
        }
        self.say("from now on, a transaction with no row is taken not to have committed");
        self.say("if this is a copy and the original is still in use, give it a new id instead");
        self.list(|subject| {
            let facts = subject.dossier.as_ref()?.standing.facts();
            (subject.case.state == State::NeedsOperator && judge(facts) == Verdict::AskOperator)
                .then(|| {
                    format!(
                        "recovery will roll back {} on {}",
                        subject.case.id,
                        places(&subject.held)
                    )
                })
        });
        Ok(Deed::Trust(suspects.clone()))
    }

    fn new_log_id(&mut self) -> Result<Deed, Error> {
        let overview = &self.survey.overview;
        if let Some(process) = overview.coordinators.first() {
            return self.refuse(format!(
                "stop its coordinators first; {} is running",
                process.service
            ));
        }
        if !overview.log.is_suspect {
            self.needs_force("nothing shows that this is the clone and not the original")?;
        }
        let old = overview.log.id.clone().unwrap_or_default();
        self.say(format!(
            "it gets a new id, and leaves every branch of log {old} alone"
        ));
        self.list(|subject| {
            let id = &subject.case.id;
            (subject.case.state.is_in_doubt()).then(|| format!("it will no longer recover {id}"))
        });
        Ok(Deed::NewId)
    }

    /// In a fixed order, so that two plans can be compared.
    fn list(&mut self, consequence: impl Fn(&Subject) -> Option<String>) {
        let mut lines: Vec<_> = self
            .survey
            .subjects
            .iter()
            .filter_map(consequence)
            .collect();
        lines.sort();
        lines.into_iter().for_each(|line| self.say(line));
    }
}

pub(super) fn contradiction(decision: Decision) -> String {
    format!(
        "the log says {}, and nothing may contradict a logged decision",
        verb(decision)
    )
}

fn places(held: &[Held]) -> String {
    let names: Vec<_> = held.iter().map(|held| held.resource.name()).collect();
    names.join(", ")
}

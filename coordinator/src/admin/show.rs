//! Finding a transaction by what an operator typed.

use std::collections::{BTreeSet, HashMap};

use super::survey::{Subject, Survey};
use super::{Admin, AuditRecord, Case, Decision, Detail, State, refusal};
use crate::log::Log;
use crate::protocol::look_up;
use crate::{Error, TransactionId};

/// The subject of the audit records that are about the log itself.
pub(super) const LOG_SUBJECT: &str = "log";
const CANDIDATES_SHOWN: usize = 5;

impl Admin {
    /// Everything about one transaction, finished or not. `id` is its id, or an unambiguous
    /// prefix, or the name of one of its prepared branches.
    pub async fn show(&self, id: &str) -> Result<Detail, Error> {
        let (mut survey, mut found) = self.find(&[id.to_owned()]).await?;
        let id = found.pop().unwrap_or_default();
        let audit = match survey.books() {
            Ok(books) => books.log.audit(&id).await.map_err(Error::Log)?,
            Err(_) => Vec::new(),
        };
        let is_asked = |subject: &Subject| subject.case.id == id;
        let (mut case, outcome) = match survey.subjects.iter().position(is_asked) {
            Some(index) => {
                let Subject {
                    case,
                    dossier,
                    held,
                } = survey.subjects.swap_remove(index);
                let ours = dossier.filter(|_| case.state != State::Foreign);
                let outcome = ours.map(|ours| look_up(ours.standing.facts(), !held.is_empty()));
                (case, outcome)
            }
            None => {
                survey.books()?;
                (departed(id), None)
            }
        };
        // Only a commit row says which resources took part.
        if let Some((server, _)) = survey.overview.errors().next()
            && case.state == State::Finished
            && case.decision != Some(Decision::Commit)
        {
            case.state = State::Waiting;
            case.explanation += &format!("; {server} did not answer, and may hold a branch");
        }
        Ok(Detail {
            case,
            outcome,
            audit,
            log: survey.overview.log,
            resources: survey.overview.resources,
        })
    }

    /// What operators did to the log itself, oldest first.
    pub async fn log_audit(&self) -> Result<Vec<AuditRecord>, Error> {
        let read = async {
            let log = Log::attach(&self.options, &self.schema).await?;
            log.ok_or_else(|| self.no_log())?.audit(LOG_SUBJECT).await
        };
        read.await.map_err(Error::Log)
    }

    /// The full ids that `texts` stand for, and a survey that includes them.
    pub(super) async fn find(&self, texts: &[String]) -> Result<(Survey, Vec<String>), Error> {
        let parsed = |texts: &[String]| -> Vec<TransactionId> {
            texts.iter().filter_map(|text| text.parse().ok()).collect()
        };
        let asked = parsed(texts);
        let mut survey = self.survey(&asked).await;
        let mut ids = BTreeSet::new();
        let subjects = by_id(&survey);
        for text in texts {
            ids.insert(match text.parse::<TransactionId>() {
                Ok(id) => id.to_string(),
                Err(_) if subjects.contains_key(text.as_str()) => text.clone(),
                Err(_) => complete(&survey, text).await?,
            });
        }
        let ids: Vec<_> = ids.into_iter().collect();
        let asked = parsed(&ids);
        let is_unread = |id: &TransactionId| !subjects.contains_key(&*id.to_string());
        if survey.books().is_ok() && asked.iter().any(is_unread) {
            survey = self.survey(&asked).await;
        }
        Ok((survey, ids))
    }
}

pub(super) fn by_id(survey: &Survey) -> HashMap<&str, &Subject> {
    let subjects = survey.subjects.iter();
    subjects
        .map(|subject| (subject.case.id.as_str(), subject))
        .collect()
}

async fn complete(survey: &Survey, text: &str) -> Result<String, Error> {
    let prefix = text.trim().to_ascii_lowercase();
    if prefix.is_empty() {
        return refusal("the id is empty");
    }
    let cases = survey.subjects.iter().map(|subject| &subject.case);
    let is_meant = |case: &&Case| {
        case.state != State::Finished && case.id.starts_with(&prefix)
            || (case.branches.iter()).any(|branch| branch.name.as_deref() == Some(text))
    };
    let mut ids: BTreeSet<_> = cases.filter(is_meant).map(|case| case.id.clone()).collect();
    // Before the dash is typed, history would drown what `list` shows.
    if let Ok(books) = survey.books()
        && prefix.contains('-')
    {
        let past = books.log.ids_starting(&prefix, CANDIDATES_SHOWN + 1);
        ids.extend(past.await.map_err(Error::Log)?);
    }
    if ids.is_empty() {
        let audited = survey.books()?.log.audited_as(text).await;
        ids.extend(audited.map_err(Error::Log)?);
    }
    let shown: Vec<_> = ids.iter().take(CANDIDATES_SHOWN).cloned().collect();
    match (&shown[..], survey.overview.errors().next()) {
        ([id], _) => Ok(id.clone()),
        ([], None) => refusal(format!("no transaction matches {text:?}")),
        ([], Some((server, error))) => refusal(format!(
            "no transaction matches {text:?}, but {server} did not answer: {error}"
        )),
        _ => refusal(format!(
            "{text:?} is ambiguous; among its matches are {}",
            shown.join(", ")
        )),
    }
}

/// Another manager's transaction, of which only audit records are left.
fn departed(id: String) -> Case {
    Case {
        id,
        manager: "another manager".into(),
        state: State::Finished,
        decision: None,
        owner: None,
        age_seconds: None,
        explanation: "no resource that answered holds a branch of it".into(),
        last_error: None,
        branches: Vec::new(),
    }
}

//! One look at the log and the resources: a scan, the log, and a second scan.
//!
//! The first scan says which rows to read. The second drops the transactions that were only in
//! mid-commit, and, having begun after the rows were read, shows which branches are finished.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use futures_util::future::join_all;
use tokio::time::Instant;

use super::{Admin, Case, Holding, LogState, Overview, ResourceState, case, foreign};
use crate::limits::within;
use crate::log::{Dossier, Log, Owners};
use crate::participant::{Content, Prepared, PreparedId, Scan};
use crate::resource::{CALL_TIMEOUT, Resource};
use crate::{Error, LogId, ResourceError, TransactionId, Xid};

pub(super) struct Survey {
    /// Its transactions are in `subjects` instead.
    pub(super) overview: Overview,
    pub(super) subjects: Vec<Subject>,
    pub(super) resources: Vec<Arc<Resource>>,
    books: Result<Books, ResourceError>,
}

/// What the log said.
pub(super) struct Books {
    pub(super) log: Arc<Log>,
    pub(super) owners: Owners,
}

pub(super) struct Subject {
    pub(super) case: Case,
    /// What the log holds under its id, if that is one of Handfast's.
    pub(super) dossier: Option<Dossier>,
    pub(super) held: Vec<Held>,
}

/// A branch that a resource lists as prepared.
#[derive(Clone)]
pub(super) struct Held {
    pub(super) resource: Arc<Resource>,
    pub(super) server: String,
    pub(super) prepared: Prepared,
    pub(super) holding: Holding,
}

impl Held {
    pub(super) fn xid(&self) -> Option<&Xid> {
        match &self.prepared.id {
            PreparedId::Xid(xid) => Some(xid),
            PreparedId::Plain(_) => None,
        }
    }

    pub(super) fn log(&self) -> Option<LogId> {
        Some(self.xid()?.origin()?.0)
    }

    /// The name under which a commit row would list it.
    pub(super) fn entry_name(&self) -> String {
        String::from_utf8_lossy(self.xid().map_or(&[], Xid::qualifier)).into_owned()
    }
}

impl Survey {
    pub(super) fn books(&self) -> Result<&Books, Error> {
        let books = self.books.as_ref();
        books.map_err(|error| Error::Log(error.clone()))
    }
}

impl Admin {
    /// `asked` are included even if they are finished or unheard of.
    pub(super) async fn survey(&self, asked: &[TransactionId]) -> Survey {
        let participants = self.participants.iter().cloned();
        let resources: Vec<_> = participants.map(Resource::new).map(Arc::new).collect();
        let (log, first) = tokio::join!(
            within(CALL_TIMEOUT, Log::attach(&self.options, &self.schema)),
            join_all(resources.iter().map(|resource| inspect(resource)))
        );
        let is_missing = matches!(log, Ok(None));
        let listed = first.iter().flatten().flat_map(|scan| &scan.prepared);
        let mut ids: BTreeSet<_> = asked.iter().copied().collect();
        ids.extend(listed.filter_map(|prepared| match &prepared.id {
            PreparedId::Xid(xid) => Some(xid.origin()?.1),
            PreparedId::Plain(_) => None,
        }));
        let (books, dossiers) = match self.read_log(log, ids).await {
            Ok((books, dossiers)) => (Ok(books), dossiers),
            Err(error) => (Err(error), Vec::new()),
        };
        let known = books.as_ref().ok();
        let mut dossiers: HashMap<_, _> = dossiers
            .into_iter()
            .map(|dossier| (dossier.standing.id.to_string(), dossier))
            .collect();

        let log_id = known.map(|books| books.log.id);
        let looks = resources.iter().zip(first);
        let looks = join_all(looks.map(|(resource, first)| look_again(resource, first, log_id)));
        let looks = looks.await;
        let states = resources.iter().zip(&looks);
        let states = states.map(|(resource, look)| ResourceState {
            name: resource.name().to_owned(),
            prepared: look.as_ref().ok().map(Vec::len),
            error: look.as_ref().err().cloned(),
        });
        let overview = Overview {
            log: LogState {
                id: log_id.map(|id| id.to_string()),
                error: books.as_ref().err().cloned(),
                is_missing,
                is_suspect: known.is_some_and(|books| !books.owners.suspects.is_empty()),
            },
            coordinators: known.map_or(Vec::new(), |books| books.owners.alive()),
            resources: states.collect(),
            transactions: Vec::new(),
        };

        let mut groups = group(looks.into_iter().flatten().flatten(), &dossiers);
        for id in dossiers.keys() {
            groups.entry(id.clone()).or_default();
        }
        let subjects = groups.into_iter().map(|(id, held)| {
            let dossier = dossiers.remove(&id);
            Subject {
                case: case::describe(id, known, &resources, dossier.as_ref(), &held),
                dossier,
                held,
            }
        });
        let mut subjects: Vec<_> = subjects.collect();
        let age = |subject: &Subject| subject.case.age_seconds.unwrap_or_default();
        subjects.sort_by(|a, b| age(b).total_cmp(&age(a)));
        Survey {
            overview,
            subjects,
            resources,
            books,
        }
    }

    async fn read_log(
        &self,
        log: Result<Option<Log>, ResourceError>,
        ids: BTreeSet<TransactionId>,
    ) -> Result<(Books, Vec<Dossier>), ResourceError> {
        let log = Arc::new(log?.ok_or_else(|| self.no_log())?);
        let (owners, dossiers) = log.dossiers(ids.into_iter().collect()).await?;
        Ok((Books { log, owners }, dossiers))
    }

    pub(super) fn no_log(&self) -> ResourceError {
        let schema = &self.schema;
        ResourceError::setup(format!("the database has no log in schema {schema}"))
    }
}

pub(super) async fn inspect(resource: &Resource) -> Result<Scan, ResourceError> {
    within(CALL_TIMEOUT, resource.participant.inspect()).await
}

/// Each branch of the second scan, and whether the first had it too.
async fn look_again(
    resource: &Arc<Resource>,
    first: Result<Scan, ResourceError>,
    log: Option<LogId>,
) -> Result<Vec<(Held, bool)>, ResourceError> {
    let began_at = Instant::now();
    let second = match &first {
        Ok(_) => inspect(resource).await,
        Err(error) => Err(error.clone()),
    };
    if let Some(log) = log {
        resource.note_scan(second.clone(), log, began_at);
    }
    let earlier: HashSet<_> = first?.prepared.into_iter().map(|old| old.id).collect();
    let Scan { server, prepared } = second?;
    let mut holdings = Vec::new().into_iter();
    if !prepared.is_empty() {
        match within(CALL_TIMEOUT, resource.participant.holdings(&prepared)).await {
            Ok(answer) => holdings = answer.into_iter(),
            Err(error) => tracing::warn!(resource = resource.name(), %error, "cannot list locks"),
        }
    }
    let held = prepared.into_iter().map(|prepared| {
        let lingers = earlier.contains(&prepared.id);
        let held = Held {
            resource: resource.clone(),
            server: server.clone(),
            prepared,
            holding: holdings.next().unwrap_or(Content::Both.into()),
        };
        (held, lingers)
    });
    Ok(held.collect())
}

fn group(
    branches: impl Iterator<Item = (Held, bool)>,
    dossiers: &HashMap<String, Dossier>,
) -> BTreeMap<String, Vec<Held>> {
    let mut groups = BTreeMap::<_, Vec<Held>>::new();
    for (held, lingers) in branches {
        let id = foreign::case_id(&held.server, &held.prepared.id);
        if !lingers && !dossiers.contains_key(&id) {
            continue;
        }
        let group = groups.entry(id).or_default();
        // Two resources in one Postgres database, or on one MySQL server, list the same branches.
        let is_twin = |other: &Held| {
            other.prepared.id == held.prepared.id
                && (held.log().is_some() || other.server == held.server)
        };
        match group.iter().position(is_twin) {
            Some(twin) if held.entry_name() == held.resource.name() => group[twin] = held,
            Some(_) => {}
            None => group.push(held),
        }
    }
    groups
}

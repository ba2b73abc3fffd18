//! What an operator sees and does: the library behind `handfast status`, `list`, `show`,
//! `resolve`, `forget` and `doctor`. Every answer is serializable.
//!
//! Looking changes nothing: it runs no recovery, takes no lease and creates no table. A change
//! takes two calls, so that a person can read its consequences in between.
//!
//! ```no_run
//! # async fn page(coordinator: handfast_coordinator::Coordinator) {
//! let overview = coordinator.admin().overview().await;
//! for case in overview.transactions.iter().filter(|case| case.state.is_in_doubt()) {
//!     println!("{}: {}", case.id, case.explanation);
//! }
//! # }
//! ```

mod apply;
mod case;
mod doctor;
mod foreign;
mod plan;
mod show;
mod survey;
mod tables;
mod view;

use std::fmt;
use std::sync::Arc;

use sqlx::postgres::PgConnectOptions;

pub use crate::protocol::Decision;
pub use doctor::{Checkup, Finding, Level};
pub use plan::{Action, Plan};
pub use tables::Tables;
pub use view::{
    AuditRecord, BlockedSession, BranchState, BranchView, Case, Detail, Holding, LogState,
    Overview, Process, ResourceState, State, Status,
};

use crate::participant::Participant;
use crate::postgres::Schema;
use crate::{Coordinator, Error};

/// A view of one log and its resources, from [`Coordinator::admin`] or, with no coordinator
/// running, from [`Builder::admin`](crate::Builder::admin). It is cheap to clone.
#[derive(Clone)]
pub struct Admin {
    options: Arc<PgConnectOptions>,
    schema: Schema,
    participants: Arc<[Arc<dyn Participant>]>,
}

impl Admin {
    pub(crate) fn new(
        options: PgConnectOptions,
        schema: Schema,
        participants: Vec<Arc<dyn Participant>>,
    ) -> Self {
        Self {
            options: Arc::new(options),
            schema,
            participants: participants.into(),
        }
    }

    /// Joins the log with what each resource holds. A server that does not answer within five
    /// seconds is reported as such, along with all that the others said.
    pub async fn overview(&self) -> Overview {
        let survey = self.survey(&[]).await;
        let cases = survey.subjects.into_iter().map(|subject| subject.case);
        Overview {
            transactions: cases.filter(|case| case.state != State::Finished).collect(),
            ..survey.overview
        }
    }

    /// Where the log is, for code that keeps state beside it. The options hold the password.
    pub fn log_location(&self) -> (&PgConnectOptions, &Schema) {
        (&self.options, &self.schema)
    }
}

impl fmt::Debug for Admin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // The options hold the password.
        f.debug_struct("Admin").finish_non_exhaustive()
    }
}

impl Coordinator {
    /// The operator's view of this coordinator's log and resources.
    pub fn admin(&self) -> Admin {
        let (options, schema) = self.log_location();
        let resources = self.shared().resources();
        let participants = resources.iter().map(|known| known.participant.clone());
        Admin::new(options.clone(), schema.clone(), participants.collect())
    }
}

fn refusal<T>(reason: impl Into<String>) -> Result<T, Error> {
    Err(Error::Invalid(reason.into()))
}

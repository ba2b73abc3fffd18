//! A delivery in a worker's hand, and how far it has come.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use handfast_coordinator::Backoff;
use handfast_participants::{Delivery, Message, Redeliveries};

use crate::burial::Detail;
use crate::received::Part;
use crate::settings::Settings;
use crate::{Acknowledge, Fault, Received, plain};

/// From this many redeliveries on, a message may be what killed its earlier consumers.
const SUSPECT_FROM: u32 = 2;

/// What the next transaction does with a message.
#[derive(Clone)]
pub(super) enum Job {
    Handle,
    Catch(Fault),
    Bury(Fault),
}

pub(super) struct Item {
    pub(super) delivery: Delivery,
    pub(super) received: Received,
    pub(super) part: Part,
    /// The index of the first condition that it meets.
    pub(super) route: Option<usize>,
    pub(super) job: Job,
    pub(super) detail: Detail,
    pub(super) is_suspect: bool,
    /// It failed in a batch, or has failed alone.
    pub(super) is_isolated: bool,
    pub(super) failed_catches: u32,
    /// Commits that rolled back. A broker may count each as a delivery.
    pub(super) failed_commits: u32,
    pub(super) backoff: Backoff,
}

impl Item {
    /// `suspicion` is how many more messages may be suspected on the strength of a flag.
    pub(super) fn new(
        settings: &Settings,
        resource: &Arc<str>,
        delivery: Delivery,
        suspicion: &mut usize,
    ) -> Self {
        let received = Received::of(&delivery);
        let is_redelivered_often = match delivery.redeliveries() {
            Redeliveries::Count(count) => count >= SUSPECT_FROM,
            Redeliveries::Unknown if delivery.is_redelivered() && *suspicion > 0 => {
                *suspicion -= 1;
                true
            }
            Redeliveries::Unknown => false,
        };
        let mut item = Self {
            part: Part {
                document_type: resource.clone(),
                resource: resource.clone(),
                source: received.source.clone(),
                history_key: None,
                message: received.message.clone(),
            },
            route: None,
            job: Job::Handle,
            detail: Detail::Full,
            is_suspect: is_redelivered_often && settings.max_crashes.is_some(),
            is_isolated: false,
            failed_catches: 0,
            failed_commits: 0,
            backoff: settings.backoff.clone(),
            delivery,
            received,
        };
        // Filters and keys are user code.
        let routed = catch_unwind(AssertUnwindSafe(|| item.find_route(settings)));
        if let Err(fault) = routed.unwrap_or_else(|payload| Err(Fault::of_panic(&*payload))) {
            item.job = Job::Bury(fault);
        }
        item
    }

    /// A message that this refuses has no route and no key, so its burial touches no state.
    fn find_route(&mut self, settings: &Settings) -> Result<(), Fault> {
        let (message, source) = (self.delivery.message(), self.delivery.source());
        let mut conditions = settings.routes.iter().map(|(it, _)| it).enumerate();
        let met = conditions.find_map(|(index, it)| Some((index, it, it.take(message, source)?)));
        let Some((index, condition, its_type)) = met else {
            let fault = || Fault::of_runtime(Fault::UNMATCHED, "the message meets no condition");
            return settings.drops_unmatched.then_some(()).ok_or_else(fault);
        };
        if let (Some(join), None) = (condition.join.name(), activation(message)) {
            let cause = format!("the join {join} needs an activation id, and the message has none");
            return Err(Fault::of_runtime(Fault::NO_ACTIVATION, cause));
        }
        let key = settings
            .history
            .as_ref()
            .and_then(|history| match &history.key_of {
                Some(key_of) => key_of(message),
                None => (message.id.as_ref().filter(|id| !id.is_empty()))
                    .map(|id| format!("{}/{source} {id}", self.part.resource)),
            });
        if key.is_none() && settings.acknowledge == Acknowledge::Xa {
            plain::check_certain(&self.delivery)
                .map_err(|cause| Fault::of_runtime(Fault::IN_DOUBT, cause))?;
        }
        self.part.history_key = key.map(String::into_bytes);
        self.part.document_type = its_type;
        self.route = Some(index);
        Ok(())
    }

    pub(super) fn runs_alone(&self) -> bool {
        self.is_suspect || self.is_isolated || !matches!(self.job, Job::Handle)
    }

    /// What identifies the message from one process to the next.
    pub(super) fn identity(&self) -> &[u8] {
        let message = self.delivery.message();
        let id = message.id.as_deref().map(str::as_bytes);
        id.or(message.body.as_bytes()).unwrap_or_default()
    }

    pub(super) fn activation(&self) -> &[u8] {
        activation(&self.delivery).unwrap_or_default().as_bytes()
    }
}

fn activation(message: &Message) -> Option<&str> {
    let activation = message.envelope.activation.as_deref();
    activation.filter(|activation| !activation.is_empty())
}

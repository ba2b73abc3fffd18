//! What the doctor can say of a broker. OpenWire discloses none of a broker's settings.

use std::any::Any;

use handfast_coordinator::ResourceError;
use handfast_coordinator::admin::Finding;

use super::branch::BrokerBranch;
use super::settings::Kind;
use crate::transport::Session;
use crate::{Destination, Message};

/// Nobody subscribes to it, so what is sent there is dropped.
const PROBE_TOPIC: &str = "handfast.doctor";

const MISCOUNT: &str = "KahaDB miscounts a queue that has a prepared branch when it starts, and \
    from its next start on holds that queue's last messages back";
const REBUILD_INDEX: &str = "give <kahaDB> an indexDirectory of this broker's own, and empty it \
    before every start";

/// Reaches those who have never run the doctor, while the harm is still to come.
pub(super) fn warn_of_restart(server: &str) {
    tracing::warn!(
        server,
        remedy = REBUILD_INDEX,
        "the broker has restarted; {MISCOUNT}"
    );
}

pub(super) fn findings(kind: Kind) -> Vec<Finding> {
    match kind {
        Kind::Classic => vec![
            Finding::ok("ActiveMQ Classic, which lists its prepared branches"),
            Finding::ok("it sets no delivery limit of its own"),
            Finding::warning(
                format!("its start-up cannot be seen from here; {MISCOUNT}"),
                REBUILD_INDEX,
            ),
        ],
        Kind::Artemis => vec![
            Finding::ok("ActiveMQ Artemis, which lists its prepared branches"),
            Finding::warning(
                "its delivery limit cannot be read from here; by default it gives up on a message \
                 after 10 deliveries, and drops it unless a dead-letter address is bound",
                "in broker.xml's <address-setting>, set \
                 <max-delivery-attempts>-1</max-delivery-attempts>",
            ),
        ],
    }
}

pub(super) async fn rehearse(work: &(dyn Any + Send + Sync)) -> Result<(), ResourceError> {
    let branch: &BrokerBranch = work.downcast_ref().ok_or_else(|| {
        ResourceError::setup("another kind of resource is registered under this name")
    })?;
    let mut message = Message::text("probe");
    message.stamp("doctor");
    branch.send(Destination::topic(PROBE_TOPIC), message).await
}

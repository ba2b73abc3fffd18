//! The sends and acknowledgements that a branch has yet to write.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use handfast_coordinator::ResourceError;
use handfast_coordinator::postgres::{Schema, bigint_array};

use super::Queues;
use super::claims::Claim;
use super::sends::{ArrayLiteral, Sends};
use crate::postgres::script::Script;
use crate::transport::Receipt;
use crate::{Delivery, Destination, Message};

/// How many bytes of sends are buffered before they go out early.
const BUFFER_BYTES: usize = 4 << 20;

#[derive(Default)]
pub(in crate::postgres) struct Mail {
    sends: Sends,
    /// By row, so that acknowledging twice is acknowledging once.
    acknowledged: BTreeMap<(i64, i64), Delivery>,
    /// The queues and topics whose consumers have more to do after the commit.
    to_wake: BTreeSet<String>,
    /// Statements that stand for acknowledgements on another broker.
    pub(in crate::postgres) statements: Vec<String>,
    /// The mail of each [`Lodger`](crate::Lodger), whose queues may be in another schema.
    lodgers: Vec<(Arc<Queues>, Mail)>,
}

impl Mail {
    pub(in crate::postgres) fn is_used(&self) -> bool {
        !self.acknowledged.is_empty()
            || !self.to_wake.is_empty()
            || !self.statements.is_empty()
            || !self.lodgers.is_empty()
    }

    pub(in crate::postgres) fn of_lodger(&mut self, queues: &Arc<Queues>) -> &mut Self {
        let known = (self.lodgers.iter()).position(|(theirs, _)| Arc::ptr_eq(theirs, queues));
        let at = known.unwrap_or_else(|| {
            self.lodgers.push((queues.clone(), Self::default()));
            self.lodgers.len() - 1
        });
        &mut self.lodgers[at].1
    }

    /// Returns whether the buffer is full.
    pub(in crate::postgres) fn send(
        &mut self,
        to: &Destination,
        message: &Message,
    ) -> Result<bool, ResourceError> {
        if !matches!(to, Destination::Queue(_) | Destination::Topic(_)) {
            return Err(ResourceError::permanent(
                "the built-in broker has no temporary destinations",
            ));
        }
        self.sends
            .push(to, message)
            .map_err(ResourceError::permanent)?;
        self.to_wake.insert(to.to_string());
        Ok(self.sends.size() > BUFFER_BYTES)
    }

    pub(in crate::postgres) fn acknowledge(
        &mut self,
        queues: &Arc<Queues>,
        delivery: &Delivery,
    ) -> Result<(), ResourceError> {
        let claim = delivery
            .receipt::<Claim>()
            .filter(|claim| Arc::ptr_eq(&claim.queues, queues))
            .ok_or_else(|| {
                ResourceError::permanent("the message was received from another resource or handle")
            })?;
        if !claim.is_held() {
            return Err(ResourceError::permanent(
                "the message is no longer held by this consumer",
            ));
        }
        if claim.blocks_others {
            self.to_wake.insert(delivery.source().to_string());
        }
        self.acknowledged
            .insert((claim.row, claim.token), delivery.clone());
        Ok(())
    }

    pub(in crate::postgres) fn write_sends(&mut self, schema: &Schema, script: &mut Script) {
        for (queues, mail) in &mut self.lodgers {
            mail.write_sends(&queues.schema, script);
        }
        if self.sends.size() > 0 {
            script.push_with(|sql| {
                sql.push_str(&format!("call {schema}.send("));
                std::mem::take(&mut self.sends).write_arguments(sql);
                sql.push(')');
            });
        }
    }

    pub(in crate::postgres) fn write_acknowledgements(&self, schema: &Schema, script: &mut Script) {
        for (queues, mail) in &self.lodgers {
            mail.write_acknowledgements(&queues.schema, script);
        }
        for statement in &self.statements {
            script.push(statement);
        }
        if !self.acknowledged.is_empty() {
            let mut positions = ArrayLiteral::default();
            self.claims().for_each(|claim| {
                positions.push(Some(format_args!(
                    "({},{})",
                    claim.position.0, claim.position.1
                )))
            });
            let tokens: BTreeSet<_> = self.claims().map(|claim| claim.token).collect();
            let (positions, tokens) = (positions.finish(), bigint_array(tokens));
            let may_head_groups = self.claims().any(|claim| claim.blocks_others);
            script.push(&format!(
                "call {schema}.acknowledge({positions}, {tokens}, {may_head_groups})"
            ));
        }
    }

    /// The server does not say which claim was lost, so all are given up.
    pub(in crate::postgres) fn note_lost(&self) {
        self.claims().for_each(Claim::give_back);
        self.lodgers.iter().for_each(|(_, mail)| mail.note_lost());
    }

    pub(in crate::postgres) fn note_committed(self, queues: &Arc<Queues>) {
        self.claims().for_each(Claim::note_consumed);
        queues.wake(self.to_wake);
        for (queues, mail) in self.lodgers {
            mail.note_committed(&queues);
        }
    }

    fn claims(&self) -> impl Iterator<Item = &Claim> {
        self.acknowledged.values().filter_map(Delivery::receipt)
    }
}

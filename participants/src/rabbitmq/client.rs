//! One connection, and the declarations that leave whatever exists as it is.

use std::sync::Arc;
use std::time::Duration;

use handfast_coordinator::participant::within;
use handfast_coordinator::{ErrorKind, ResourceError};
use lapin::options::{BasicQosOptions, ExchangeDeclareOptions, QueueDeclareOptions};
use lapin::types::{FieldTable, ShortString};
use lapin::uri::AMQPUri;
use lapin::{Channel, Connection, ConnectionProperties, ExchangeKind, Queue};
use parking_lot::Mutex;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const CLOSE_TIMEOUT: Duration = Duration::from_secs(3);

pub(super) const ACCESS_REFUSED: u16 = 403;
const NOT_FOUND: u16 = 404;
const RESOURCE_LOCKED: u16 = 405;
const PRECONDITION_FAILED: u16 = 406;
const NOT_ALLOWED: u16 = 530;

pub(super) struct Client {
    uri: AMQPUri,
    connection: tokio::sync::Mutex<Option<Arc<Connection>>>,
    idle_pinger: Mutex<Option<Channel>>,
}

impl Client {
    pub(super) fn new(uri: AMQPUri) -> Self {
        Self {
            uri,
            connection: Default::default(),
            idle_pinger: Mutex::default(),
        }
    }

    async fn connection(&self) -> Result<Arc<Connection>, ResourceError> {
        let mut slot = self.connection.lock().await;
        if let Some(open) = slot.as_ref().filter(|it| it.status().connected()) {
            return Ok(open.clone());
        }
        let properties = ConnectionProperties::default().with_connection_name("handfast".into());
        let connected = Connection::connect_uri(self.uri.clone(), properties).await;
        let connection = connected.map_err(|error| match reply_code(&error) {
            Some(ACCESS_REFUSED | NOT_ALLOWED) => ResourceError::setup(error),
            _ => ResourceError::unavailable(error),
        })?;
        Ok(slot.insert(Arc::new(connection)).clone())
    }

    /// A new channel, which closes when it is dropped.
    pub(super) async fn channel(&self) -> Result<Channel, ResourceError> {
        let open = async { (self.connection().await?.create_channel().await).map_err(failure) };
        within(CONNECT_TIMEOUT, open).await
    }

    pub(super) async fn ping(&self) -> Result<(), ResourceError> {
        let idle = self.idle_pinger.lock().take();
        let channel = match idle.filter(|channel| channel.status().connected()) {
            Some(channel) => channel,
            None => self.channel().await?,
        };
        set_prefetch(&channel, 1).await?;
        *self.idle_pinger.lock() = Some(channel);
        Ok(())
    }

    /// The broker closes a channel that asks for something missing, so this may replace it.
    pub(super) async fn ensure_queue(
        &self,
        channel: &mut Channel,
        name: &str,
    ) -> Result<(), ResourceError> {
        if find_queue(channel, name).await?.is_none() {
            *channel = self.channel().await?;
            let options = QueueDeclareOptions {
                durable: true,
                ..Default::default()
            };
            let declared = channel.queue_declare(short(name)?, options, FieldTable::default());
            declared.await.map_err(failure)?;
        }
        Ok(())
    }

    /// As [`Self::ensure_queue`].
    pub(super) async fn ensure_exchange(
        &self,
        channel: &mut Channel,
        name: &str,
    ) -> Result<(), ResourceError> {
        let name = short(name)?;
        match declare_exchange(channel, name.clone(), true).await {
            Err(error) if reply_code(&error) == Some(NOT_FOUND) => {
                *channel = self.channel().await?;
                declare_exchange(channel, name, false).await
            }
            found => found,
        }
        .map_err(failure)
    }

    pub(super) async fn close(&self) {
        self.idle_pinger.lock().take();
        let close = async {
            if let Some(connection) = self.connection.lock().await.take() {
                // The broker ends a broken connection by itself.
                let _ = connection.close(200, "done".into()).await;
            }
        };
        let _ = tokio::time::timeout(CLOSE_TIMEOUT, close).await;
    }
}

async fn declare_exchange(
    channel: &Channel,
    name: ShortString,
    passive: bool,
) -> lapin::Result<()> {
    let options = ExchangeDeclareOptions {
        passive,
        durable: true,
        ..Default::default()
    };
    (channel.exchange_declare(name, ExchangeKind::Fanout, options, FieldTable::default())).await
}

/// The channel is closed if there is none.
pub(super) async fn find_queue(
    channel: &Channel,
    name: &str,
) -> Result<Option<Queue>, ResourceError> {
    let options = QueueDeclareOptions {
        passive: true,
        ..Default::default()
    };
    match (channel.queue_declare(short(name)?, options, FieldTable::default())).await {
        Ok(queue) => Ok(Some(queue)),
        Err(error) if reply_code(&error) == Some(NOT_FOUND) => Ok(None),
        Err(error) => Err(failure(error)),
    }
}

/// It binds only later consumers, so it also serves as a round trip that changes nothing.
pub(super) async fn set_prefetch(channel: &Channel, messages: u16) -> Result<(), ResourceError> {
    let set = channel.basic_qos(messages, BasicQosOptions::default());
    set.await.map_err(failure)
}

pub(super) fn short(name: &str) -> Result<ShortString, ResourceError> {
    ShortString::try_new(name).map_err(|_| {
        ResourceError::permanent(format!("RabbitMQ's names have up to 255 bytes: {name}"))
    })
}

pub(super) fn reply_code(error: &lapin::Error) -> Option<u16> {
    match error.kind() {
        lapin::ErrorKind::ProtocolError(refusal) => Some(refusal.get_id()),
        _ => None,
    }
}

pub(super) fn failure(error: lapin::Error) -> ResourceError {
    let kind = match (error.kind(), reply_code(&error)) {
        (_, Some(ACCESS_REFUSED | RESOURCE_LOCKED | PRECONDITION_FAILED))
        | (lapin::ErrorKind::SerialisationError(_), _) => ErrorKind::Permanent,
        _ => ErrorKind::Unavailable,
    };
    ResourceError::new(kind, error)
}

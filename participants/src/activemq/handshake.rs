//! From a host's address to a connection that is ready for work.

use std::sync::Arc;
use std::time::Duration;

use handfast_coordinator::ResourceError;
use tokio_util::task::TaskTracker;

use super::connection::{Connection, Shared};
use super::failure::{Failure, unsendable};
use super::openwire::{Encoder, Incoming, TxId, VERSION, Verb, WireXid};
use super::settings::{Host, Kind, Settings};
use super::socket::{self, io_error};

/// Far more than a greeting takes, and less than any other protocol's first bytes read as a length.
const MAX_GREETING: usize = 1 << 16;

/// What a connection calls itself. An id that is not given is made up.
#[derive(Clone, Copy, Default)]
pub(super) struct Ids<'a> {
    /// The broker refuses one that is in use.
    pub client: Option<&'a str>,
    /// Classic closes the connection that has it. Never send under one that was used before.
    pub connection: Option<&'a str>,
}

/// Connects and logs in.
pub(super) async fn connect(
    host: &Host,
    settings: &Settings,
    ids: Ids<'_>,
    closing: &TaskTracker,
) -> Result<Connection, Failure> {
    let connection = greet(host, settings, ids, closing).await?;
    let (user, password) = (settings.user.as_deref(), settings.password.as_deref());
    let login = connection
        .ask(|out, reply| out.connection_info(reply, &connection.client_id, user, password))?;
    if let Err(failure) = connection.wait(login).await {
        connection.abort("the login failed");
        return Err(failure);
    }
    let (opened, forgotten) = connection.write(|wire| {
        let opened = vec![
            wire.ask(Encoder::session_info)?,
            wire.ask(Encoder::producer_info)?,
        ];
        Ok((opened, wire.verb(Verb::Forget, &TxId::Local(0))?))
    })?;
    connection.check(opened).await?;

    // Both brokers give the same greeting, but only Classic minds forgetting what it never knew.
    let mistake = match (connection.wait(forgotten).await, settings.kind) {
        (Ok(_), Kind::Artemis) => return Ok(connection),
        (Err(Failure::Refused(_)), Kind::Classic) => {
            return connection.raise_fence().await.map(|()| connection);
        }
        (Ok(_), Kind::Classic) => "this broker is ActiveMQ Artemis; start the URL with artemis://",
        (Err(Failure::Refused(_)), Kind::Artemis) => {
            "this broker is ActiveMQ Classic; start the URL with activemq://"
        }
        (Err(lost), _) => return Err(lost),
    };
    Err(ResourceError::setup(mistake).into())
}

/// Refuses an Artemis before 2.32, which consumes a message at once when its branch is unknown.
/// The broker does not say its version, but that release changed the answer to this rollback.
pub(super) async fn check_artemis_version(connection: &Connection) -> Result<(), Failure> {
    let unknown = TxId::Xa(WireXid {
        format: 0,
        global: "handfast-version-check".into(),
        branch: "none".into(),
    });
    match connection
        .wait(connection.write(|wire| wire.verb(Verb::Rollback, &unknown))?)
        .await
    {
        Err(old) if old.mentions(&["xaErrorCode:-4"]) => {
            Err(ResourceError::setup("this Artemis is too old; XA over OpenWire needs 2.32").into())
        }
        Err(lost @ Failure::Lost(_)) => Err(lost),
        _ => Ok(()),
    }
}

async fn greet(
    host: &Host,
    settings: &Settings,
    ids: Ids<'_>,
    closing: &TaskTracker,
) -> Result<Connection, ResourceError> {
    // Message ids are made from this, and Classic drops a message whose id it has seen.
    let new_id = format!("ID:handfast-{}", uuid::Uuid::new_v4().simple());
    let id = ids.connection.unwrap_or(&new_id).to_owned();
    let mut out = Encoder::new(id.clone());
    let timeout_ms = settings.timeout.as_millis() as i64;
    out.wire_format(timeout_ms, settings.max_frame as i64)
        .map_err(unsendable)?;

    let (mut reader, mut writer) = socket::open(host, settings).await.map_err(io_error)?;
    socket::write(&mut writer, &out.take()).await?;
    reader.max_frame = MAX_GREETING;
    let stranger = || {
        ResourceError::setup(
            "the server does not speak OpenWire here; check the port, and tls=true",
        )
    };
    let format = match reader.next(|| ()).await {
        Ok(Incoming::WireFormat(format)) if format.version >= VERSION => format,
        Ok(Incoming::WireFormat(_)) => {
            return Err(ResourceError::setup(format!(
                "the broker lacks OpenWire {VERSION}"
            )));
        }
        Err(error) if error.kind() != handfast_coordinator::ErrorKind::Setup => return Err(error),
        Err(error) if error.to_string().starts_with("TLS") => return Err(error),
        _ => return Err(stranger()),
    };
    // What the broker delivers is a little larger than what it was sent.
    reader.max_frame = settings.max_frame + MAX_GREETING;
    let (server, run) = loop {
        match (reader.next(|| ()).await?, settings.kind) {
            (Incoming::Broker { name, id }, Kind::Classic) => {
                break (format!("activemq:{name}"), Some(id));
            }
            (Incoming::Broker { id, .. }, Kind::Artemis) => break (format!("artemis:{id}"), None),
            _ => {}
        }
    };

    let shared = Arc::new(Shared::new(settings.kind, out, writer));
    let silence = format
        .max_inactivity
        .map_or(Duration::MAX, Duration::from_millis);
    socket::spawn(shared.clone(), reader, silence.min(settings.timeout));
    let max_frame = format.max_frame.and_then(|limit| limit.try_into().ok());
    Ok(Connection {
        shared,
        id,
        client_id: ids.client.map_or(new_id, str::to_owned),
        server,
        run,
        max_frame: settings.max_frame.min(max_frame.unwrap_or(usize::MAX)),
        timeout: settings.timeout,
        closing: closing.clone(),
        quiet_commits: Default::default(),
        pace: Default::default(),
    })
}

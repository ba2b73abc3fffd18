//! The connection, and requests to JetStream's API.

use std::collections::HashSet;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use async_nats::connection::State;
use async_nats::{ConnectErrorKind, ConnectOptions, RequestErrorKind, StatusCode};
use handfast_coordinator::participant::within;
use handfast_coordinator::{BoxError, ErrorKind, ResourceError};
use parking_lot::Mutex;
use percent_encoding::percent_decode_str;
pub(super) use serde_json::Value as Json;
use serde_json::json;
use tokio::time::{Instant, timeout};
use tokio_util::task::TaskTracker;
use url::Url;

const CALL_TIMEOUT: Duration = Duration::from_secs(10);
const CLOSE_TIMEOUT: Duration = Duration::from_secs(3);
const LIVENESS_INTERVAL: Duration = Duration::from_millis(100);
/// async-nats cannot be told never to reconnect. If it did so in the middle of a batch, later
/// messages would overtake those that were lost, so it is held off until the batch has failed.
const RECONNECT_DELAY: Duration = Duration::from_secs(30);

pub(super) struct Client {
    address: String,
    user: String,
    password: Option<String>,
    requires_tls: bool,
    connection: tokio::sync::Mutex<Option<async_nats::Client>>,
    /// The id of the server last connected to, which is new at each of its starts.
    server_run: Mutex<Arc<str>>,
    /// The streams that an errand is trimming.
    pub(super) trimming: Mutex<HashSet<String>>,
    /// Deliveries that are being given back, and streams that are being trimmed.
    pub(super) errands: TaskTracker,
}

impl Client {
    pub(super) fn new(url: Url) -> Result<Self, String> {
        let mut requires_tls = false;
        for (key, value) in url.query_pairs() {
            requires_tls = match (&*key, value.to_ascii_lowercase().parse()) {
                ("tls", Ok(flag)) => flag,
                _ => return Err("the URL's only settings are tls=true and history_seconds".into()),
            };
        }
        let decoded = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let (host, port) = (
            url.host_str().unwrap_or_default(),
            url.port().unwrap_or(4222),
        );
        Ok(Self {
            address: format!("nats://{host}:{port}"),
            user: decoded(url.username()),
            password: url.password().map(decoded),
            requires_tls,
            connection: Default::default(),
            server_run: Mutex::default(),
            trimming: Mutex::default(),
            errands: TaskTracker::new(),
        })
    }

    pub(super) async fn connection(&self) -> Result<async_nats::Client, ResourceError> {
        within(CALL_TIMEOUT, async {
            let mut slot = self.connection.lock().await;
            match slot.as_ref().filter(|it| is_up(it)) {
                Some(open) => Ok(open.clone()),
                None => Ok(slot.insert(self.connect().await?).clone()),
            }
        })
        .await
    }

    async fn connect(&self) -> Result<async_nats::Client, ResourceError> {
        let options = match (self.user.clone(), self.password.clone()) {
            (user, Some(password)) => ConnectOptions::with_user_and_password(user, password),
            (token, None) if !token.is_empty() => ConnectOptions::with_token(token),
            _ => ConnectOptions::new(),
        };
        let has_connected = Arc::new(AtomicBool::new(false));
        let is_reconnecting = has_connected.clone();
        let connecting = options
            .name("handfast")
            .require_tls(self.requires_tls)
            .ping_interval(CALL_TIMEOUT)
            .max_reconnects(1)
            .reconnect_delay_callback(move |_| {
                RECONNECT_DELAY * u32::from(is_reconnecting.load(Ordering::Relaxed))
            })
            .connect(self.address.as_str());
        let connection = connecting.await.map_err(|error| match error.kind() {
            ConnectErrorKind::Authentication
            | ConnectErrorKind::AuthorizationViolation
            | ConnectErrorKind::ServerParse
            | ConnectErrorKind::Tls => ResourceError::setup(error),
            _ => failure(error),
        })?;
        has_connected.store(true, Ordering::Relaxed);
        *self.server_run.lock() = connection.server_info().server_id.into();
        Ok(connection)
    }

    /// Read after [`Client::connection`], this is that connection's run, unless it has broken.
    pub(super) fn server_run(&self) -> Arc<str> {
        self.server_run.lock().clone()
    }

    /// Waits for a reply, but not on a connection that has broken.
    pub(super) async fn reply_on<T>(
        &self,
        connection: &async_nats::Client,
        reply: impl Future<Output = T>,
    ) -> Result<T, ResourceError> {
        let (mut reply, deadline) = (pin!(reply), Instant::now() + CALL_TIMEOUT);
        loop {
            match timeout(LIVENESS_INTERVAL, &mut reply).await {
                Ok(reply) => return Ok(reply),
                Err(_) if !is_up(connection) => return Err(failure("the connection broke")),
                Err(_) if Instant::now() < deadline => {}
                Err(_) => {
                    self.connection.lock().await.take();
                    return Err(failure(format!(
                        "no answer within {CALL_TIMEOUT:?}: the server is down, or denies this user the subject"
                    )));
                }
            }
        }
    }

    pub(super) async fn request(
        &self,
        connection: &async_nats::Client,
        subject: String,
        body: Vec<u8>,
    ) -> Result<async_nats::Message, ResourceError> {
        let request = async_nats::Request::new()
            .payload(body.into())
            .timeout(None);
        let reply = self.reply_on(connection, connection.send_request(subject, request));
        reply.await?.map_err(|error| match error.kind() {
            RequestErrorKind::NoResponders => failure("JetStream is not running on this server"),
            _ => failure(error),
        })
    }

    /// Calls the API. `None` means that the stream, consumer or message does not exist.
    pub(super) async fn look_up(
        &self,
        call: &str,
        request: Json,
    ) -> Result<Option<Json>, ResourceError> {
        let body = match request {
            Json::Null => Vec::new(),
            request => request.to_string().into_bytes(),
        };
        let (connection, subject) = (self.connection().await?, format!("$JS.API.{call}"));
        let reply = self.request(&connection, subject, body).await?;
        let answer: Json = serde_json::from_slice(&reply.payload).map_err(failure)?;
        // Of a consumer that is being deleted, older servers give neither its state nor an error.
        let is_blank = (answer.as_object()).is_some_and(|fields| fields.keys().eq(["type"]));
        if is_blank || answer["error"]["code"] == 404 {
            return Ok(None);
        }
        unless_refused(answer).map(Some)
    }

    pub(super) async fn ask(&self, call: &str, request: Json) -> Result<Json, ResourceError> {
        let answer = self.look_up(call, request).await?;
        answer.ok_or_else(|| failure("the stream or its consumer was deleted"))
    }

    /// Every page of a list.
    pub(super) async fn list(&self, call: &str, field: &str) -> Result<Vec<Json>, ResourceError> {
        let mut items = Vec::new();
        loop {
            let page = self.ask(call, json!({ "offset": items.len() })).await?;
            let added = page[field].as_array().map_or(&[][..], Vec::as_slice);
            items.extend_from_slice(added);
            if added.is_empty() || page["total"].as_u64() <= Some(items.len() as u64) {
                return Ok(items);
            }
        }
    }

    pub(super) async fn close(&self) {
        let close = async {
            self.errands.close();
            self.errands.wait().await;
            let connection = self.connection.lock().await.take();
            if let Some(connection) = connection.filter(is_up) {
                // What is lost here only comes again.
                let _ = connection.flush().await;
            }
        };
        let _ = timeout(CLOSE_TIMEOUT, close).await;
    }
}

pub(super) fn is_up(connection: &async_nats::Client) -> bool {
    connection.connection_state() != State::Disconnected
}

/// Before 2.10, a restart can make a stream with interest retention drop what a consumer wants.
pub(super) fn keeps_interest(connection: &async_nats::Client) -> bool {
    connection.is_server_compatible(2, 10, 0)
}

pub(super) fn number(field: &Json) -> u64 {
    field.as_u64().unwrap_or_default()
}

pub(super) fn answer_in(reply: &async_nats::Message) -> Result<Json, ResourceError> {
    if reply.status == Some(StatusCode::NO_RESPONDERS) {
        return Err(failure("the stream is not running"));
    }
    unless_refused(serde_json::from_slice(&reply.payload).map_err(failure)?)
}

fn unless_refused(answer: Json) -> Result<Json, ResourceError> {
    /// "Consumer name already in use" and its like, when two processes create or replace one at once.
    const RACES: [u64; 4] = [10013, 10100, 10148, 10149];
    /// A subject that overlaps another stream's, and a configuration that is not valid.
    const MISTAKES: [u64; 2] = [10065, 10052];
    let Some(error) = answer.get("error") else {
        return Ok(answer);
    };
    let cause = error["err_code"].as_u64().unwrap_or_default();
    let is_final = MISTAKES.contains(&cause) || (error["code"] == 400 && !RACES.contains(&cause));
    let kind = if is_final {
        ErrorKind::Permanent
    } else {
        ErrorKind::Unavailable
    };
    let description = error["description"].as_str().unwrap_or("it gave no reason");
    Err(ResourceError::new(
        kind,
        format!("JetStream refused: {description}"),
    ))
}

pub(super) fn failure(cause: impl Into<BoxError>) -> ResourceError {
    ResourceError::unavailable(cause)
}

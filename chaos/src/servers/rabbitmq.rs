use std::path::{Path, PathBuf};

use tokio::sync::OnceCell;

use super::process::{Port, Process, find_program, random_word};
use crate::{Result, wait_for};

/// What Debian puts on `PATH` is a wrapper that switches to the system's user and folders.
const DEBIAN_PROGRAM: &str = "/usr/lib/rabbitmq/bin/rabbitmq-server";
const VARIABLE: &str = "HANDFAST_RABBITMQ_BIN";
/// One scheduler that does not spin, and the command-line tools' port on loopback.
const ERLANG_OPTIONS: &str = "+S 1:1 +sbwt none +sbwtdcpu none +sbwtdio none -start_epmd false \
    -kernel inet_dist_use_interface {127,0,0,1}";

/// A private RabbitMQ node, from the folder that `HANDFAST_RABBITMQ_BIN` names, or else Debian's
/// or `PATH`. It has an Erlang port mapper of its own.
pub struct RabbitMq {
    process: Process,
    port_mapper: Process,
    distribution: Port,
    tls: Port,
    password: String,
}

impl RabbitMq {
    /// Creates a node and waits until it accepts connections.
    pub async fn start() -> Result<Self> {
        let server = Self {
            process: Process::new("rabbitmq")?,
            port_mapper: Process::new("epmd")?,
            distribution: Port::reserve()?,
            tls: Port::reserve()?,
            password: format!("p{}", random_word()),
        };
        let mapper = &server.port_mapper;
        let mut epmd = mapper.command(find_program(
            "epmd",
            "HANDFAST_ERLANG_BIN",
            [],
            "rabbitmq-server",
        )?);
        epmd.args(["-address", "127.0.0.1", "-port", &mapper.port().to_string()]);
        mapper.start(&mut epmd, || mapper.is_listening()).await?;
        let (port, password) = (server.process.port(), &server.password);
        server.process.make_certificate().await?;
        let (tls_port, certificate) = (server.tls.number(), server.certificate());
        let certificate = certificate.display();
        let settings = format!(
            "listeners.tcp.1 = 127.0.0.1:{port}\n\
             listeners.ssl.1 = 127.0.0.1:{tls_port}\n\
             ssl_options.certfile = {certificate}\n\
             ssl_options.keyfile = {certificate}\n\
             ssl_options.verify = verify_none\n\
             default_user = admin\n\
             default_pass = {password}\n\
             log.console = true\n\
             log.file = false\n"
        );
        server.process.write("rabbitmq.conf", settings)?;
        server.process.write("plugins", "[].\n")?;
        server.restart().await?;
        Ok(server)
    }

    /// One node for the whole process, for tests that leave it running and use names of their own.
    pub async fn shared() -> Result<&'static Self> {
        static SHARED: OnceCell<RabbitMq> = OnceCell::const_new();
        SHARED.get_or_try_init(Self::start).await
    }

    /// The URL, which stays the same across restarts.
    pub fn url(&self) -> String {
        format!(
            "amqp://admin:{}@127.0.0.1:{}",
            self.password,
            self.process.port()
        )
    }

    /// The URL of its TLS port.
    pub fn tls_url(&self) -> String {
        format!(
            "amqps://admin:{}@127.0.0.1:{}",
            self.password,
            self.tls.number()
        )
    }

    /// A PEM file with the server's certificate, which clients must trust for TLS.
    pub fn certificate(&self) -> PathBuf {
        self.process.certificate()
    }

    /// The loopback port, which stays the same across restarts.
    pub fn port(&self) -> u16 {
        self.process.port()
    }

    /// Everything that the node has logged.
    pub fn log(&self) -> String {
        self.process.log()
    }

    /// Ends the node with SIGKILL.
    pub async fn crash(&self) -> Result<()> {
        self.process.crash().await?;
        // The node is a child of the script that was waited for.
        let is_gone = || async { (!self.process.is_listening().await).then_some(()) };
        wait_for("RabbitMQ to end", is_gone).await
    }

    /// Starts the node again on the same port and data, crashing it first if it is running.
    pub async fn restart(&self) -> Result<()> {
        self.crash().await?;
        let mut server = self.process.command(program()?);
        let files = [
            ("RABBITMQ_CONFIG_FILE", "rabbitmq.conf"),
            ("RABBITMQ_ENABLED_PLUGINS_FILE", "plugins"),
            ("RABBITMQ_MNESIA_BASE", "data"),
            ("RABBITMQ_LOG_BASE", "logs"),
            // These do not exist, and keep the system's own out.
            ("RABBITMQ_CONF_ENV_FILE", "environment"),
            ("RABBITMQ_ADVANCED_CONFIG_FILE", "advanced.config"),
        ];
        server
            .envs(files.map(|(variable, name)| (variable, self.process.folder().join(name))))
            .env("RABBITMQ_NODENAME", "handfast@localhost")
            .env("RABBITMQ_DIST_PORT", self.distribution.number().to_string())
            .env("RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS", ERLANG_OPTIONS)
            .env("ERL_EPMD_ADDRESS", "127.0.0.1")
            .env("ERL_EPMD_PORT", self.port_mapper.port().to_string());
        self.process
            .start(&mut server, || self.process.is_listening())
            .await
    }
}

fn program() -> Result<PathBuf> {
    if std::env::var_os(VARIABLE).is_none() && Path::new(DEBIAN_PROGRAM).is_file() {
        return Ok(DEBIAN_PROGRAM.into());
    }
    find_program("rabbitmq-server", VARIABLE, [], "rabbitmq-server")
}

impl std::fmt::Debug for RabbitMq {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "RabbitMQ on port {}", self.process.port())
    }
}

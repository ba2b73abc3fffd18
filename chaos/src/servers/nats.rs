use std::path::PathBuf;

use nix::sys::signal::Signal;
use tokio::sync::OnceCell;

use super::process::{Process, find_program, random_word};
use crate::Result;

/// A private NATS server with JetStream, from the folder that `HANDFAST_NATS_BIN` names, or else
/// `PATH` or `/usr/sbin`.
pub struct Nats {
    process: Process,
    password: String,
}

impl Nats {
    /// Creates a server and waits until it accepts connections.
    pub async fn start() -> Result<Self> {
        Self::create(false).await
    }

    /// [`Nats::start`], for a server that requires TLS.
    pub async fn start_with_tls() -> Result<Self> {
        Self::create(true).await
    }

    async fn create(has_tls: bool) -> Result<Self> {
        let server = Self {
            process: Process::new("nats")?,
            password: format!("p{}", random_word()),
        };
        let (port, password) = (server.process.port(), &server.password);
        let mut settings = format!(
            "listen: \"127.0.0.1:{port}\"\n\
             jetstream {{ store_dir: \"data\" }}\n\
             authorization {{ user: admin, password: \"{password}\", timeout: 60 }}\n"
        );
        if has_tls {
            server.process.make_certificate().await?;
            settings += "tls { cert_file: \"tls.pem\", key_file: \"tls.pem\", timeout: 60 }\n";
        }
        server.process.write("nats.conf", settings)?;
        server.restart().await?;
        Ok(server)
    }

    /// One server for the whole process, for tests that leave it running and use names of their own.
    pub async fn shared() -> Result<&'static Self> {
        static SHARED: OnceCell<Nats> = OnceCell::const_new();
        SHARED.get_or_try_init(Self::start).await
    }

    /// The URL, which stays the same across restarts.
    pub fn url(&self) -> String {
        format!(
            "nats://admin:{}@127.0.0.1:{}",
            self.password,
            self.process.port()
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

    /// Everything that the server has logged.
    pub fn log(&self) -> String {
        self.process.log()
    }

    /// Ends the server with SIGKILL.
    pub async fn crash(&self) -> Result<()> {
        self.process.crash().await
    }

    /// Shuts the server down cleanly.
    pub async fn stop(&self) -> Result<()> {
        self.process.stop(Signal::SIGINT).await
    }

    /// The folder in which each stream has a folder.
    pub fn streams(&self) -> PathBuf {
        self.process.folder().join("data/jetstream/$G/streams")
    }

    /// Starts the server again on the same port and data, crashing it first if it is running.
    pub async fn restart(&self) -> Result<()> {
        let program = find_program(
            "nats-server",
            "HANDFAST_NATS_BIN",
            ["/usr/sbin".into()],
            "nats-server",
        )?;
        let mut server = self.process.command(program);
        server.args(["--config", "nats.conf"]);
        self.process
            .start(&mut server, || self.process.is_listening())
            .await
    }
}

impl std::fmt::Debug for Nats {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "NATS on port {}", self.process.port())
    }
}

use super::Postgres;
use super::process::{Process, find_program};
use crate::Result;
use crate::proxy::redirect;

/// A private PgBouncer in transaction mode, in front of every database of one [`Postgres`].
///
/// Its program comes from the folder that `HANDFAST_PGBOUNCER_BIN` names, or else from `PATH` or
/// `/usr/sbin`.
#[derive(Debug)]
pub struct PgBouncer {
    process: Process,
}

impl PgBouncer {
    /// Starts it, for the superuser. It takes server connections in turn, so that a client which
    /// leans on session state fails soon.
    pub async fn start(postgres: &Postgres) -> Result<Self> {
        let program = find_program(
            "pgbouncer",
            "HANDFAST_PGBOUNCER_BIN",
            ["/usr/sbin".into()],
            "pgbouncer",
        )?;
        let process = Process::new("pgbouncer")?;
        let users = format!("\"postgres\" \"{}\"\n", postgres.password());
        process.write("users.txt", users)?;
        let settings = format!(
            "[databases]\n\
             * = host=127.0.0.1 port={}\n\
             [pgbouncer]\n\
             listen_addr = 127.0.0.1\n\
             listen_port = {}\n\
             unix_socket_dir =\n\
             auth_type = plain\n\
             auth_file = users.txt\n\
             pool_mode = transaction\n\
             server_round_robin = 1\n\
             max_client_conn = 500\n\
             ignore_startup_parameters = extra_float_digits\n",
            postgres.port(),
            process.port(),
        );
        let settings = process.write("pgbouncer.ini", settings)?;
        let mut pgbouncer = process.command(program);
        process
            .start(pgbouncer.arg(settings), || process.is_listening())
            .await?;
        Ok(Self { process })
    }

    /// The URL that reaches, through PgBouncer, the database that `url` reaches directly.
    pub fn url_for(&self, url: &str) -> String {
        redirect(url, self.process.port())
    }

    /// Everything that PgBouncer has logged.
    pub fn log(&self) -> String {
        self.process.log()
    }
}

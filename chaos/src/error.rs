/// The result of setting up a server or a fault.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a server or a fault could not be set up.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A server's program is not on this machine.
    #[error("cannot find {program}: {remedy}")]
    NotInstalled {
        /// What was looked for.
        program: String,
        /// How to get it.
        remedy: String,
    },
    /// A server, or a program that sets one up, failed.
    #[error("{name} {problem}; the end of its log:\n{log}")]
    Server {
        /// Which server.
        name: String,
        /// What went wrong.
        problem: String,
        /// The last lines that it printed.
        log: String,
    },
    /// A condition did not come true in time.
    #[error("gave up waiting for {0}")]
    TimedOut(String),
    /// The operating system refused.
    #[error(transparent)]
    Io(#[from] std::io::Error),
    /// Handfast itself failed.
    #[error(transparent)]
    Handfast(#[from] handfast_coordinator::Error),
    /// A statement failed.
    #[error(transparent)]
    Sql(#[from] sqlx::Error),
}

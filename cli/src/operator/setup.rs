//! `handfast init`, `migrate` and `completions`.

use std::fs::OpenOptions;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use handfast_coordinator::Error;
use handfast_coordinator::admin::Tables;
use serde_json::json;

use super::render::{Advisor, Format, emit};
use crate::exit::Failure;
use crate::resources::Resources;

const TEMPLATE: &str = include_str!("handfast.toml");

#[derive(clap::Args)]
pub struct MigrateArgs {
    /// Print the SQL, for a DBA to run, and connect to nothing
    #[arg(long)]
    print: bool,
    /// Only the tables of the log's database, or only those of the Postgres resources
    #[arg(long, value_enum)]
    only: Option<Part>,
    /// Let this role use the tables
    #[arg(long, value_name = "ROLE")]
    grant: Option<String>,
    #[command(flatten)]
    format: Format,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Part {
    Log,
    Queues,
}

pub fn init(format: Format, path: &Path, advisor: &Advisor) -> Result<(), Failure> {
    let name = path.display().to_string();
    // Someone is bound to write a password into it.
    let file = OpenOptions::new()
        .write(true)
        .create_new(true)
        .mode(0o600)
        .open(path);
    file.and_then(|mut file| file.write_all(TEMPLATE.as_bytes()))
        .map_err(|error| Failure::failed(format!("cannot create {name}: {error}")))?;
    format.print(&json!({ "wrote": name }), || {
        let next = advisor.command("doctor");
        vec![format!(
            "wrote {name}; put your URLs in it, then run: {next}"
        )]
    })
}

pub async fn migrate(args: MigrateArgs, resources: &Resources) -> Result<(), Failure> {
    let admin = resources.admin()?;
    let ((log, schema), role) = (admin.log_location(), args.grant.as_deref());
    let (wants_log, wants_queues) = (
        args.only != Some(Part::Queues),
        args.only != Some(Part::Log),
    );
    if args.print {
        let parts = [
            (wants_log, Tables::Log, "the log's database"),
            (
                wants_queues,
                Tables::Queues,
                "each Postgres resource that has queues",
            ),
        ];
        let scripts =
            (parts.iter().filter(|(is_wanted, ..)| *is_wanted)).map(|(_, tables, place)| {
                format!("-- For {place}.\n{}\n", tables.script(schema, role))
            });
        let sql: String = scripts.collect();
        return match args.format.json {
            true => args.format.print(&json!({ "sql": sql }), Vec::new),
            false => emit(&sql),
        };
    }
    let mut migrated = Vec::new();
    if wants_log {
        Tables::Log
            .install(log, schema, role)
            .await
            .map_err(Error::Log)?;
        migrated.push("log".to_owned());
    }
    for resource in resources.postgres().filter(|_| wants_queues) {
        let (name, database) = (resource.name(), resource.pool().connect_options());
        let installed = Tables::Queues.install(&database, schema, role).await;
        installed.map_err(|cause| Error::resource(name, cause))?;
        migrated.push(format!("resource {name}"));
    }
    args.format.print(&json!({ "up_to_date": migrated }), || {
        (migrated.iter())
            .map(|place| format!("{place}: up to date"))
            .collect()
    })
}

pub fn completions(shell: clap_complete::Shell, mut cli: clap::Command) -> Result<(), Failure> {
    // The generator panics when a write fails.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut cli, "handfast", &mut script);
    emit(&String::from_utf8_lossy(&script))
}

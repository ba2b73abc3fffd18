//! What a broker's URL says.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use percent_encoding::percent_decode_str;
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::{ClientConfig, RootCertStore, crypto};
use url::Url;

const DEFAULT_PORT: u16 = 61616;
const OPTIONS: &str = "tls, tls_ca, tls_cert, tls_key, timeout, connections and max_frame_size";
/// The URL may hold a password, so no error quotes it.
const BAD_HOSTS: &str = "the URL is not of the form SCHEME://USER:PASSWORD@HOST:PORT,HOST:PORT; \
                         a ? in the password must be percent-encoded";

/// The two brokers speak one protocol, but need different care.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Classic,
    Artemis,
}

pub(super) struct Host {
    pub name: String,
    pub port: u16,
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.name.contains(':') {
            true => write!(f, "[{}]:{}", self.name, self.port),
            false => write!(f, "{}:{}", self.name, self.port),
        }
    }
}

pub(super) struct Settings {
    pub kind: Kind,
    pub hosts: Vec<Host>,
    pub user: Option<String>,
    pub password: Option<String>,
    pub tls: Option<TlsConnector>,
    /// The longest wait for an answer, and the longest silence.
    pub timeout: Duration,
    /// How many connections the branches that only send may share.
    pub connections: usize,
    /// The largest frame in either direction, and the largest body once inflated.
    pub max_frame: usize,
}

#[derive(Default)]
struct TlsOptions {
    wanted: Option<bool>,
    ca: Option<String>,
    cert: Option<String>,
    key: Option<String>,
}

impl Settings {
    pub fn parse(url: &str) -> Result<Self, String> {
        let (scheme, rest) = url.trim().split_once("://").ok_or(BAD_HOSTS)?;
        let (authority, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (login, hosts) = authority.rsplit_once('@').unwrap_or(("", authority));
        let (user, password) = login.split_once(':').unwrap_or((login, ""));
        let mut settings = Self {
            kind: match scheme.eq_ignore_ascii_case("artemis") {
                true => Kind::Artemis,
                false => Kind::Classic,
            },
            hosts: hosts
                .split(',')
                .map(parse_host)
                .collect::<Option<_>>()
                .ok_or(BAD_HOSTS)?,
            user: decode(user)?,
            password: decode(password)?,
            tls: None,
            timeout: Duration::from_secs(30),
            connections: 8,
            max_frame: 128 << 20,
        };
        let mut tls = TlsOptions::default();
        for (name, value) in url::form_urlencoded::parse(query.as_bytes()) {
            let number = |least: usize, most: usize| {
                let number = value.parse().ok().filter(|n| (least..=most).contains(n));
                number.ok_or_else(|| format!("{name} is a whole number from {least} to {most}"))
            };
            match &*name.to_ascii_lowercase() {
                "tls" => {
                    let wanted = value.to_ascii_lowercase().parse();
                    tls.wanted = Some(wanted.or(Err("tls is true or false"))?);
                }
                "tls_ca" => tls.ca = Some(value.to_string()),
                "tls_cert" => tls.cert = Some(value.to_string()),
                "tls_key" => tls.key = Some(value.to_string()),
                "timeout" => settings.timeout = Duration::from_secs(number(1, 120)? as u64),
                "connections" => settings.connections = number(1, 1024)?,
                "max_frame_size" => settings.max_frame = number(1 << 16, 1 << 30)?,
                _ => {
                    return Err(format!(
                        "the URL has an unknown option, or a ? in its password that is not \
                         percent-encoded; the options are {OPTIONS}"
                    ));
                }
            }
        }
        settings.tls = tls.connector()?;
        Ok(settings)
    }
}

fn parse_host(text: &str) -> Option<Host> {
    let url = Url::parse(&format!("tcp://{}", text.trim())).ok()?;
    let name = url.host_str()?.trim_matches(['[', ']']).to_owned();
    let port = url.port().unwrap_or(DEFAULT_PORT);
    (matches!(url.path(), "" | "/") && url.fragment().is_none()).then_some(Host { name, port })
}

fn decode(text: &str) -> Result<Option<String>, &'static str> {
    let text = percent_decode_str(text).decode_utf8();
    let text = text.or(Err("the user and the password must be UTF-8"))?;
    Ok((!text.is_empty()).then(|| text.into_owned()))
}

impl TlsOptions {
    fn connector(self) -> Result<Option<TlsConnector>, String> {
        let has_files = self.ca.is_some() || self.cert.is_some() || self.key.is_some();
        match (self.wanted, has_files) {
            (Some(false), true) => return Err("tls=false contradicts the other tls options".into()),
            (Some(false) | None, false) => return Ok(None),
            _ => {}
        }
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(match &self.ca {
            Some(path) => certificates("tls_ca", path)?,
            None => rustls_native_certs::load_native_certs().certs,
        });
        if roots.is_empty() {
            return Err("there is no certificate to trust; name a PEM file in tls_ca".into());
        }
        #[allow(
            deprecated,
            reason = "sqlx uses ring too, so this adds no second library"
        )]
        let provider = crypto::ring::default_provider();
        let builder = ClientConfig::builder_with_provider(provider.into())
            .with_safe_default_protocol_versions()
            .map_err(|error| error.to_string())?
            .with_root_certificates(roots);
        let config = match (&self.cert, &self.key) {
            (None, None) => builder.with_no_client_auth(),
            (Some(cert), Some(key)) => {
                let key = PrivateKeyDer::from_pem_file(key).map_err(|error| match error {
                    tokio_rustls::rustls::pki_types::pem::Error::Io(error) => {
                        format!("cannot read tls_key {key:?}: {error}")
                    }
                    // The parser's own errors quote lines of the file.
                    _ => format!("tls_key {key:?} holds no unencrypted private key in PEM"),
                })?;
                builder
                    .with_client_auth_cert(certificates("tls_cert", cert)?, key)
                    .map_err(|error| format!("cannot use tls_cert with tls_key: {error}"))?
            }
            _ => return Err("tls_cert and tls_key go together".into()),
        };
        Ok(Some(Arc::new(config).into()))
    }
}

fn certificates(option: &str, path: &str) -> Result<Vec<CertificateDer<'static>>, String> {
    let text =
        std::fs::read(path).map_err(|error| format!("cannot read {option} {path:?}: {error}"))?;
    let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&text);
    let found: Option<Vec<_>> = CertificateDer::pem_slice_iter(text)
        .map(Result::ok)
        .collect();
    found
        .filter(|found| !found.is_empty())
        .ok_or_else(|| format!("{option} {path:?} holds no certificates in PEM"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_url_is_read() {
        let url = " ARTEMIS://a%40b:p%3A,w@d@one:1, two,[::1]:3/?Timeout=7&connections=2\r\n";
        let settings = Settings::parse(url).unwrap();
        let hosts: Vec<_> = settings.hosts.iter().map(Host::to_string).collect();
        assert_eq!(hosts, ["one:1", "two:61616", "[::1]:3"]);
        assert_eq!(settings.kind, Kind::Artemis);
        assert_eq!(settings.user.as_deref(), Some("a@b"));
        assert_eq!(settings.password.as_deref(), Some("p:,w@d"));
        assert_eq!((settings.timeout.as_secs(), settings.connections), (7, 2));
    }

    #[test]
    fn mistakes_are_named_and_the_password_is_not() {
        for (rest, expected) in [
            ("u:secret@", "not of the form"),
            ("u:secret@a:port", "not of the form"),
            ("u:secret@a,,b", "not of the form"),
            ("u:secret@a/queue", "not of the form"),
            ("u:12?secret@a", "percent-encoded"),
            ("u:secret@a?ssl=true", "unknown option"),
            ("u:secret@a?timeout=0", "from 1 to 120"),
            ("u:secret@a?tls=maybe", "true or false"),
            ("u:secret@a?tls=false&tls_ca=x", "contradicts"),
            ("u:secret@a?tls_ca=/no/such/file", "cannot read tls_ca"),
            ("u:secret@a?tls_ca=Cargo.toml", "holds no certificates"),
        ] {
            let problem = Settings::parse(&format!("activemq://{rest}"))
                .err()
                .unwrap();
            assert!(problem.contains(expected), "{rest}: {problem}");
            assert!(!problem.contains("secret"), "{problem}");
        }
    }
}

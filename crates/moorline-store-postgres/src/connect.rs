//! From a URL to connection settings and TLS.

use std::{sync::Arc, time::Duration};

use moorline_store::StoreError;
use percent_encoding::percent_decode_str;
use rustls::{
    ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme,
    client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    crypto::{self, WebPkiSupportedAlgorithms},
    pki_types::{CertificateDer, ServerName, UnixTime, pem::PemObject},
};
use tokio_postgres::Config;
use tokio_postgres_rustls::MakeRustlsConnect;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub(crate) struct Endpoint {
    pub(crate) config: Config,
    pub(crate) tls: MakeRustlsConnect,
}

impl Endpoint {
    pub(crate) fn parse(url: &str) -> Result<Self, StoreError> {
        // tokio-postgres knows neither `sslrootcert` nor the verifying modes.
        let (base, query) = url.split_once('?').unwrap_or((url, ""));
        let (mut verify, mut root_file, mut parameters) = (false, None, Vec::new());
        for parameter in query.split('&').filter(|parameter| !parameter.is_empty()) {
            match parameter.split_once('=') {
                Some(("sslmode", "verify-ca" | "verify-full")) => {
                    verify = true;
                    parameters.push("sslmode=require");
                }
                Some(("sslrootcert", file)) => {
                    verify = true;
                    root_file = (file != "system")
                        .then(|| percent_decode_str(file).decode_utf8_lossy().into_owned());
                }
                _ => parameters.push(parameter),
            }
        }
        let url = format!("{base}?{}", parameters.join("&"));
        let mut config: Config =
            url.trim_end_matches('?').parse().map_err(|error| invalid("URL", &error))?;
        if config.get_connect_timeout().is_none() {
            config.connect_timeout(CONNECT_TIMEOUT);
        }
        let roots = verify.then(|| roots(root_file.as_deref())).transpose()?;
        Ok(Self { config, tls: MakeRustlsConnect::new(tls(roots)?) })
    }
}

fn invalid(what: &str, error: &dyn std::error::Error) -> StoreError {
    StoreError::Unavailable(format!(
        "the PostgreSQL {what} cannot be used: {}",
        crate::database::with_causes(error)
    ))
}

fn roots(file: Option<&str>) -> Result<RootCertStore, StoreError> {
    let certificates = match file {
        Some(file) => CertificateDer::pem_file_iter(file)
            .and_then(Iterator::collect)
            .map_err(|error| invalid(&format!("root certificate {file}"), &error))?,
        None => rustls_native_certs::load_native_certs().certs,
    };
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(certificates);
    Ok(roots)
}

fn tls(roots: Option<RootCertStore>) -> Result<ClientConfig, StoreError> {
    #[allow(deprecated, reason = "ring builds in seconds and needs no cmake")]
    let provider = Arc::new(crypto::ring::default_provider());
    let any = Arc::new(AnyCertificate(provider.signature_verification_algorithms));
    let builder = ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .map_err(|error| invalid("TLS set-up", &error))?;
    Ok(match roots {
        Some(roots) => builder.with_root_certificates(roots).with_no_client_auth(),
        None => builder.dangerous().with_custom_certificate_verifier(any).with_no_client_auth(),
    })
}

/// PostgreSQL's `prefer` and `require` modes encrypt without checking who the server is.
#[derive(Debug)]
struct AnyCertificate(WebPkiSupportedAlgorithms);

impl ServerCertVerifier for AnyCertificate {
    fn verify_server_cert(
        &self,
        _certificate: &CertificateDer<'_>,
        _intermediates: &[CertificateDer<'_>],
        _name: &ServerName<'_>,
        _ocsp: &[u8],
        _now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls12_signature(message, certificate, signature, &self.0)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls13_signature(message, certificate, signature, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}

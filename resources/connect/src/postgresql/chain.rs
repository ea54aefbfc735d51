//! Checks who has signed a server's certificate, by the rules that libpq gets from OpenSSL.
//!
//! webpki alone would take any certificate in `sslrootcert` for a root, whatever it says of itself.
//! It also reads neither an authority's key usage nor the server's common name.

use rustls::client::verify_server_cert_signed_by_trust_anchor;
use rustls::pki_types::{CertificateDer, SignatureVerificationAlgorithm, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, Error, RootCertStore};

use super::certificate::Certificate;

/// With the server's own and the root. webpki takes no more.
const MAX_LENGTH: usize = 8;

type Algorithms<'a> = &'a [&'static dyn SignatureVerificationAlgorithm];

struct Link<'a> {
    der: &'a CertificateDer<'a>,
    certificate: Certificate,
    /// Whether it is in `sslrootcert`.
    is_trusted: bool,
}

pub fn check(
    trusted: &[CertificateDer<'_>],
    servers: &CertificateDer<'_>,
    intermediates: &[CertificateDer<'_>],
    now: UnixTime,
    algorithms: Algorithms<'_>,
) -> Result<(), Error> {
    let link = |der| {
        Some(Link {
            der,
            certificate: Certificate::parse(der)?,
            is_trusted: trusted.contains(der),
        })
    };
    let first = link(servers).ok_or(CertificateError::BadEncoding)?;
    let mut others = Vec::from_iter(trusted.iter().chain(intermediates).filter_map(link));
    // A renewed authority may stand beside its expired self.
    others.sort_by_cached_key(|link| !link.certificate.is_valid_at(now));
    let chain = build(first, others, algorithms)?;
    for (index, Link { certificate, .. }) in chain.iter().enumerate() {
        let Some(flaw) = flaw(&chain, index, now) else {
            continue;
        };
        return Err(Error::General(match (index, certificate.common_name()) {
            (0, _) => format!("the server's certificate {flaw}"),
            (_, name) => format!(
                "the certificate of the authority {:?} {flaw}; have the server's issued anew",
                name.unwrap_or_default()
            ),
        }));
    }
    match &chain[..] {
        // webpki refuses version 1, and a certificate that is its own authority.
        [first, between @ .., root] if !first.certificate.is_version_1 => {
            let mut roots = RootCertStore::empty();
            roots.add(root.der.clone())?;
            let between = Vec::from_iter(between.iter().map(|link| link.der.clone()));
            let parsed = ParsedCertificate::try_from(servers)?;
            verify_server_cert_signed_by_trust_anchor(&parsed, &roots, &between, now, algorithms)
        }
        _ => Ok(()),
    }
}

/// Follows the signatures from the server's certificate to a trusted root.
fn build<'a>(
    first: Link<'a>,
    mut others: Vec<Link<'a>>,
    algorithms: Algorithms<'_>,
) -> Result<Vec<Link<'a>>, Error> {
    let mut chain = vec![first];
    loop {
        let last = &chain[chain.len() - 1];
        if last.is_trusted && last.certificate.is_self_issued() {
            return Ok(chain);
        }
        let issuer =
            (others.iter()).position(|it| it.certificate.has_issued(&last.certificate, algorithms));
        match issuer.filter(|_| chain.len() < MAX_LENGTH) {
            Some(index) => chain.push(others.remove(index)),
            None if chain.iter().any(|link| link.is_trusted) => {
                return Err(Error::General(
                    "`sslrootcert` has only a part of the server's chain; add the root authority's certificate to it".into(),
                ));
            }
            None => return Err(CertificateError::UnknownIssuer.into()),
        }
    }
}

/// Why a certificate may not stand at its place in the chain.
fn flaw(chain: &[Link<'_>], index: usize, now: UnixTime) -> Option<&'static str> {
    let (servers, certificate) = (&chain[0].certificate, &chain[index].certificate);
    let below = chain[..index].iter().skip(1);
    let authorities_below = below.filter(|it| !it.certificate.is_self_issued()).count();
    if !certificate.is_valid_at(now) {
        Some("has expired, or is not valid yet")
    } else if !certificate.is_for_servers() || (index == 0 && !certificate.may_shake_hands()) {
        Some("is not for TLS servers, by its key usage")
    } else if index == 0 {
        None
    } else if !certificate.is_authority(index + 1 == chain.len()) {
        Some("may not sign others, which takes CA:TRUE and keyCertSign")
    } else if certificate
        .path_length()
        .is_some_and(|limit| authorities_below > limit)
    {
        Some("has more authorities below it than its pathlen allows")
    } else if servers
        .constrained_common_name()
        .is_some_and(|name| !certificate.permits(&name))
    {
        Some("has name constraints that rule out the server's name")
    } else if servers.is_version_1 && certificate.has_further_constraints() {
        Some("has constraints that can't be checked for X.509 version 1")
    } else {
        None
    }
}

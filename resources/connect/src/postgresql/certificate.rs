//! The parts of a server's certificate that libpq goes by, and that webpki keeps to itself or
//! refuses to read. PostgreSQL's manual makes certificates of X.509 version 1, with the host in
//! the common name.

use std::net::IpAddr;
use std::time::{Duration, UNIX_EPOCH};

use ring::digest;
use rustls::pki_types::{SignatureVerificationAlgorithm, UnixTime};
use yasna::Tag;
use yasna::models::TaggedDerValue as Value;

/// Object identifiers, as encoded.
const COMMON_NAME: &[u8] = &[0x55, 4, 3];
const ALTERNATIVE_NAMES: &[u8] = &[0x55, 29, 17];
/// Those of RSA and ECDSA signatures, each with one more number for the hash.
const RSA: &[u8] = &[0x2a, 0x86, 0x48, 0x86, 0xf7, 0x0d, 1, 1];
const ECDSA: &[u8] = &[0x2a, 0x86, 0x48, 0xce, 0x3d, 4, 3];

pub struct Certificate {
    /// The signed part, as encoded.
    signed: Vec<u8>,
    algorithm: Value,
    signature: Value,
    pub is_version_1: bool,
    issuer: Value,
    validity: Vec<Value>,
    subject: Value,
    key: Value,
    extensions: Vec<Value>,
}

fn encode(value: &Value) -> Vec<u8> {
    yasna::construct_der(|writer| writer.write_tagged_der(value))
}

/// The values within a constructed one. A damaged one has none.
fn parts(value: &Value) -> Vec<Value> {
    let sequence = yasna::construct_der(|writer| {
        writer.write_sequence(|sequence| sequence.next().write_der(value.value()));
    });
    yasna::parse_der(&sequence, |reader| {
        reader.collect_sequence_of(|part| part.read_tagged_der())
    })
    .unwrap_or_default()
}

/// The last parts of those of `sequences` that start with this object identifier.
fn values_of(identifier: &[u8], sequences: &[Value]) -> Vec<Value> {
    let sequences = sequences.iter().map(parts);
    let wanted = sequences.filter(|parts| parts.first().is_some_and(|id| id.value() == identifier));
    wanted.filter_map(|mut parts| parts.pop()).collect()
}

impl Certificate {
    pub fn parse(der: &[u8]) -> Option<Self> {
        let whole = yasna::parse_der(der, |reader| reader.read_tagged_der()).ok()?;
        let [signed, algorithm, signature] = parts(&whole).try_into().ok()?;
        let fields = parts(&signed);
        let is_version_1 = fields.first()?.tag() != Tag::context(0);
        let [
            _serial,
            _algorithm,
            issuer,
            validity,
            subject,
            key,
            rest @ ..,
        ] = &fields[usize::from(!is_version_1)..]
        else {
            return None;
        };
        let extensions = rest.iter().filter(|field| field.tag() == Tag::context(3));
        Some(Self {
            signed: encode(&signed),
            algorithm,
            signature,
            is_version_1,
            issuer: issuer.clone(),
            validity: parts(validity),
            subject: subject.clone(),
            key: key.clone(),
            extensions: (extensions.flat_map(parts).flat_map(|list| parts(&list))).collect(),
        })
    }

    /// The SubjectPublicKeyInfo.
    pub fn public_key(&self) -> Vec<u8> {
        encode(&self.key)
    }

    /// Whether one of `algorithms` finds that this certificate's key has signed `message`.
    pub fn has_signed<'a>(
        &self,
        message: &[u8],
        signature: &[u8],
        mut algorithms: impl Iterator<Item = &'a &'static dyn SignatureVerificationAlgorithm>,
    ) -> bool {
        let [kind, key] = &parts(&self.key)[..] else {
            return false;
        };
        algorithms.any(|algorithm| {
            *algorithm.public_key_alg_id() == *kind.value()
                && (algorithm.verify_signature(bits(key), message, signature)).is_ok()
        })
    }

    pub fn has_issued(
        &self,
        other: &Self,
        algorithms: &[&'static dyn SignatureVerificationAlgorithm],
    ) -> bool {
        let named = (algorithms.iter())
            .filter(|algorithm| *algorithm.signature_alg_id() == *other.algorithm.value());
        self.subject == other.issuer
            && self.has_signed(&other.signed, bits(&other.signature), named)
    }

    pub fn is_valid_at(&self, now: UnixTime) -> bool {
        let now = UNIX_EPOCH + Duration::from_secs(now.as_secs());
        let now = humantime::format_rfc3339_seconds(now).to_string();
        let now = now.replace(['-', 'T', ':'], "").into_bytes();
        let with_century = |time: &Value| match time.value() {
            short @ [b'0'..=b'4', ..] if short.len() < now.len() => [b"20", short].concat(),
            short if short.len() < now.len() => [b"19", short].concat(),
            long => long.to_vec(),
        };
        matches!(&self.validity[..], [from, to] if with_century(from) <= now && now <= with_century(to))
    }

    /// The names and addresses that count for `host`. The common name does only if there is no
    /// alternative name of the host's kind.
    pub fn names_for(&self, host: &str) -> Vec<String> {
        let lists = values_of(ALTERNATIVE_NAMES, &self.extensions);
        let alternatives = lists.iter().flat_map(parts).flat_map(|list| parts(&list));
        let text = |name: &Value| String::from_utf8_lossy(name.value()).into_owned();
        let (mut names, mut addresses) = (Vec::new(), Vec::new());
        for name in alternatives {
            if name.tag() == Tag::context(2) {
                names.push(text(&name));
            } else if name.tag() == Tag::context(7) {
                let four = <[u8; 4]>::try_from(name.value()).map(IpAddr::from);
                let any = four.or_else(|_| <[u8; 16]>::try_from(name.value()).map(IpAddr::from));
                addresses.extend(any.map(|address| address.to_string()));
            }
        }
        let of_its_kind = host.parse::<IpAddr>().map_or(&names, |_| &addresses);
        if of_its_kind.is_empty() {
            let attributes = Vec::from_iter(parts(&self.subject).iter().flat_map(parts));
            names.extend(values_of(COMMON_NAME, &attributes).first().map(text));
        }
        [names, addresses].concat()
    }

    /// RFC 5929's `tls-server-end-point`: the hash of the certificate, by its signature's function.
    pub fn binding_hash(&self, der: &[u8]) -> Option<Vec<u8>> {
        let identifier = parts(&self.algorithm).into_iter().next()?;
        let function = match identifier.value().split_last()? {
            (4 | 5 | 11, RSA) | (2, ECDSA) => &digest::SHA256,
            (12, RSA) | (3, ECDSA) => &digest::SHA384,
            (13, RSA) | (4, ECDSA) => &digest::SHA512,
            _ => return None,
        };
        Some(digest::digest(function, der).as_ref().to_vec())
    }
}

/// A BIT STRING's bytes, without its count of unused bits.
fn bits(value: &Value) -> &[u8] {
    value.value().get(1..).unwrap_or_default()
}

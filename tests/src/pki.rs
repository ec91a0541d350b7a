//! Certificates for loopback servers and their clients.

use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DistinguishedName, DnType, IsCa, KeyPair,
    PKCS_ECDSA_P256_SHA256, SignatureAlgorithm,
};

/// As in the chart's certificates.
const P256: &SignatureAlgorithm = &PKCS_ECDSA_P256_SHA256;

pub struct Authority(CertifiedIssuer<'static, KeyPair>);

/// A certificate and its key, in PEM.
#[derive(Clone)]
pub struct Identity {
    pub certificate: String,
    pub key: String,
}

impl Default for Authority {
    fn default() -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(DnType::CommonName, crate::unique("test-ca"));
        Self(CertifiedIssuer::self_signed(params, KeyPair::generate_for(P256).unwrap()).unwrap())
    }
}

impl Authority {
    pub fn certificate(&self) -> String {
        self.0.pem()
    }

    pub fn server(&self) -> Identity {
        self.server_with(P256)
    }

    pub fn server_with(&self, algorithm: &'static SignatureAlgorithm) -> Identity {
        let params = CertificateParams::new(["localhost".into(), "127.0.0.1".into()]).unwrap();
        self.sign_key(&params, &KeyPair::generate_for(algorithm).unwrap())
    }

    pub fn client(&self, user: &str, group: &str) -> Identity {
        let mut params = CertificateParams::default();
        params.distinguished_name = DistinguishedName::new();
        params.distinguished_name.push(DnType::CommonName, user);
        params.distinguished_name.push(DnType::OrganizationName, group);
        self.sign(&params)
    }

    pub fn sign(&self, params: &CertificateParams) -> Identity {
        self.sign_key(params, &KeyPair::generate_for(P256).unwrap())
    }

    fn sign_key(&self, params: &CertificateParams, key: &KeyPair) -> Identity {
        Identity {
            certificate: params.signed_by(key, &self.0).unwrap().pem(),
            key: key.serialize_pem(),
        }
    }
}

//! A short way to hand series to the encoder, which escapes what needs it.

use std::fmt;

use prometheus_client::encoding::{DescriptorEncoder, NoLabelSet};
use prometheus_client::metrics::MetricType;

pub struct Page<'a>(pub DescriptorEncoder<'a>);

impl Page<'_> {
    pub fn single(&mut self, name: &str, help: &str, value: u64) -> fmt::Result {
        self.labelled(name, help, [], [([], value)])
    }

    /// A name that ends in `_total` is a counter's.
    pub fn labelled<'a, const N: usize>(
        &mut self,
        name: &str,
        help: &str,
        labels: [&str; N],
        samples: impl IntoIterator<Item = ([&'a str; N], u64)>,
    ) -> fmt::Result {
        let (name, kind) = match name.strip_suffix("_total") {
            Some(stem) => (stem, MetricType::Counter),
            None => (name, MetricType::Gauge),
        };
        let mut family = self.0.encode_descriptor(name, help, None, kind)?;
        for (values, sample) in samples {
            let labels: [_; N] = std::array::from_fn(|at| (labels[at], values[at]));
            let mut series = family.encode_family(&labels)?;
            match kind {
                MetricType::Counter => series.encode_counter::<NoLabelSet, _, u64>(&sample, None),
                _ => series.encode_gauge(&sample),
            }?;
        }
        Ok(())
    }
}

use esker_device::conformance::{Formats, Shape};
use esker_device::reference::{feed_forward, math};
use esker_fake_driver::{FakeCard, FakeRig};
use esker_quant::Random;

use super::*;
use crate::catalog::Hardware;
use crate::driver::{DeviceBuffer, Stream};
use crate::experts::experts_of;
use crate::stand_in;

#[test]
fn a_layers_routing_is_foreseen_by_its_own_norm_and_router_on_an_even_sample() {
    let (rig, model) =
        (FakeRig::new(&[FakeCard::new(86)]), Shape { layers: 2, ..Shape::SMALL_MOE }.build(Formats::PUBLISHED, 1));
    let (context, compiler) = stand_in::open(&rig);
    let mut catalog = Catalog::new(Hardware { arch: context.card().arch, sms: 2 });
    let [earlier, later] = [0, 1].map(|layer| {
        let reader = Reader::new(&mut catalog, &model, &model.layers[layer].ffn_read).unwrap();
        ExpertBlock::new(&mut catalog, &model, reader, experts_of(&model.layers[layer]).unwrap(), None).unwrap()
    });
    let (extent, mut constants) = (Extent { span: 50, chunk: 20 }, vec![0; catalog.constant_bytes()]);
    catalog.read(0, &mut constants).unwrap();
    let sizes = later.scratch(extent, false);
    let [on_card, scratch] = [constants.len(), sizes.bytes()].map(|bytes| DeviceBuffer::new(&context, bytes).unwrap());
    let kernels = compiler.build(&context, &catalog.specs(), |_, _| {}).unwrap();
    let queue = catalog.into_queue(Stream::new(&context).unwrap(), &kernels, on_card.address()).unwrap();
    let span = Pass { scratch: sizes.at(scratch.address()), first: 0, rows: extent.span, decoding: false };
    let residual = Random::new(1).values(span.rows * model.width, 1.0);
    queue.stream.upload(on_card.address(), &constants).unwrap();
    queue.stream.upload(span.scratch.residual, &residual).unwrap();

    let (address, rows) = later.foresee(&queue, &earlier, &span, extent.chunk).unwrap();
    let mut picks = vec![0u32; rows * later.used];
    queue.stream.download(&mut picks, address).unwrap();
    let (Read::Norm(gains), Some(experts)) = (&model.layers[1].ffn_read, experts_of(&model.layers[1])) else {
        panic!()
    };
    let route =
        |row| feed_forward::route(experts, &math::product(&experts.router, &math::rms(row, gains, model.epsilon)));
    assert_eq!(picks, Vec::from_iter(residual.chunks(model.width).step_by(3).flat_map(route)));
}

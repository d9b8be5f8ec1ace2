//! Rows that do not count: ignored labels and padding.

use zellige::FixedSize;
use zellige::prelude::*;

use crate::support::*;

#[test]
fn cross_entropy_ignores_the_label_minus_100() {
    let ln_3 = 3f32.ln();
    let logits = Tensor::from_rows(&[[0., ln_3], [f32::NAN, f32::INFINITY], [0., 0.], [ln_3, 0.]]);
    let labels = index(&[0, -100, 1, 0]);
    for options in targets() {
        let [loss, gradient] = with_gradient(&options, |[x, y]| nn::cross_entropy(x, y, None), [&logits, &labels]);
        assert_close(&loss, &[(4f64 * 2. * 4. / 3.).ln() / 3.]);
        assert_eq!(gradient.to_vec::<f32>()[2..4], [0., 0.]);

        let masked = |[x, y, mask]: [Value; 3]| nn::cross_entropy(x, y, mask);
        let loss = |mask: [u8; 4]| checked(&options, masked, [&logits, &labels, &mask.into()])[0].clone();
        assert_close(&loss([1, 1, 1, 0]), &[8f64.ln() / 2.]);
        assert_close(&loss([0, 1, 0, 0]), &[0.]);
    }
    let mut model = inference_model(|[x, y]| nn::cross_entropy(x, y, None));
    assert_mentions(model.call([&logits, &index(&[0, -100, -1, 0])]).unwrap_err(), &["-1"]);
}

#[test]
fn padding_that_holds_nan_reaches_no_result_and_no_gradient() {
    let size = FixedSize {
        nodes: 9,
        edges: 20,
        graphs: 2,
    };
    let real = random(&[6, 3], 1);
    let batch = size.pad([(&real, &Tensor::random_index(&[2, 12], 6, 2))]).unwrap();
    let poisoned = Tensor::concat(&[real, Tensor::full(DType::F32, &[3, 3], f64::NAN)]).unwrap();

    let weights = Weights::seeded(0);
    let gcn = nn::GcnConv::new(&weights, "gcn", 3, 3);
    let gat = nn::GatConv::new(&weights, "gat", 3, 2, 2);
    let sage = nn::SageConv::new(&weights, "sage", 4, 4);
    let gin = nn::GinConv::new(&weights, "gin", &[4, 4, 2]);
    let loss = |x: Value, [_, edges, graph_of, _, graph_mask]: [Value; 5]| {
        let h = gin.forward(sage.forward(gat.forward(gcn.forward(x, edges), edges), edges), edges);
        let pooled = segment_coo(h, graph_of, size.graphs, Reduction::Mean);
        nn::cross_entropy(pooled, constant([1i64, 0]), graph_mask) + nn::mse_loss(pooled, pooled * 0.5, graph_mask)
    };
    let names: Vec<String> = weights.trainable().iter().map(|weight| weight.name().into()).collect();

    for options in targets() {
        let args = |x| [x, &batch.edge_index, &batch.batch, &batch.node_mask, &batch.graph_mask];
        let mut plain = inference_model(|inputs: [Value; 5]| loss(inputs[0], inputs)).with_options(options.clone());
        let clean = plain.call(args(&batch.x)).unwrap()[0].to_vec::<f32>();
        assert_eq!(plain.call(args(&poisoned)).unwrap()[0].to_vec::<f32>(), clean);

        let masked = |inputs: [Value; 5]| loss(nn::masked(inputs[0], inputs[3]), inputs);
        let mut model =
            inference_model(masked).with_options(names.iter().fold(options, |so_far, name| so_far.gradient_of(name)));
        let upstream = Tensor::scalar(1f32);
        let outputs = [&batch.x, &poisoned].map(|x| model.call(Args::new(args(x)).upstream(&upstream)).unwrap());
        for name in &names {
            let [clean, other] = outputs
                .each_ref()
                .map(|outputs| outputs.gradient(name).unwrap().to_vec::<f32>());
            assert_eq!(clean, other, "{name}");
        }
    }
}

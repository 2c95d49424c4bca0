// Usage: node encode_with_transformers_js.mjs DIRECTORY INPUTS_JSON. Prints the embeddings of each modality as JSON.
import * as transformers from "@huggingface/transformers";

transformers.env.allowRemoteModels = false;
const directory = process.argv[2];
const inputs = JSON.parse(process.argv[3]);
const tokenizer = await transformers.AutoTokenizer.from_pretrained(directory);
const processor = await transformers.AutoImageProcessor.from_pretrained(directory);
const textModel = await transformers.CLIPTextModelWithProjection.from_pretrained(directory);
const imageModel = await transformers.CLIPVisionModelWithProjection.from_pretrained(directory);

const text = (await textModel(tokenizer(inputs.text, { padding: true, truncation: true }))).text_embeds.tolist();
const image = [];
for (const path of inputs.image) {
  const { image_embeds } = await imageModel(await processor(await transformers.RawImage.read(path)));
  image.push(...image_embeds.tolist());
}
console.log(JSON.stringify({ image, text }));

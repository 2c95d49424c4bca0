// Usage: node example.mjs IMAGE TEXT...
import {
  AutoImageProcessor, AutoTokenizer, CLIPTextModelWithProjection, CLIPVisionModelWithProjection, RawImage, dot,
} from "@huggingface/transformers";

const [imagePath, ...texts] = process.argv.slice(2);
const directory = import.meta.dirname;

const tokenizer = await AutoTokenizer.from_pretrained(directory);
const textModel = await CLIPTextModelWithProjection.from_pretrained(directory);
const { text_embeds } = await textModel(tokenizer(texts, { padding: true, truncation: true }));

// The graph resizes the image, so the images of one batch must have the same size.
const processor = await AutoImageProcessor.from_pretrained(directory);
const imageModel = await CLIPVisionModelWithProjection.from_pretrained(directory);
const { image_embeds } = await imageModel(await processor(await RawImage.read(imagePath)));

for (const [index, embedding] of text_embeds.tolist().entries()) {
  console.log(dot(embedding, image_embeds.data).toFixed(4), texts[index]); // the cosine similarity
}

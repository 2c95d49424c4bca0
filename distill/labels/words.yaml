# The phrase lists of the built-in vocabulary, model-written for this project. Entries are separated by commas.
people: >-
  a man, a woman, a boy, a girl, a child, a baby, a toddler, a teenager, a person, a young man, a young woman,
  an old man, an old woman, a little boy, a little girl, a blond woman, a bearded man, a dark-haired woman, a couple,
  a family, a mother and child, a father and son, two men, two women, two boys, two girls, two children, two people,
  three people, three children, several people, a group of people, a group of friends, a group of children, a crowd,
  a team, a bride and groom, a worker, a chef, a doctor, a police officer, a firefighter, a soldier, a student,
  a farmer, a musician, a singer, a dancer, an athlete, a football player, a basketball player, a runner, a cyclist,
  a motorcyclist, a skier, a surfer, a swimmer, a climber, a hiker, a tourist, a street vendor, a fashion model
animals: >-
  a dog, a puppy, a small dog, a big dog, two dogs, three dogs, a cat, a kitten, two cats, a horse, a cow, a sheep,
  a goat, a pig, a chicken, a duck, a bird, a flock of birds, a fish, a rabbit, a squirrel, a deer, a bear, a monkey,
  a lion, an elephant, a snake, an insect, a wild animal, a herd of animals
objects: >-
  a car, a truck, a bus, a train, a boat, a plane, a bicycle, a motorcycle, a scooter, a tractor, a stroller, a house,
  a building, a tower, a church, a bridge, a fence, a wall, a door, a window, a staircase, a statue, a fountain, a tent,
  a sign, a flag, a table, a sofa, a bed, a shelf, a bench, a rug, a curtain, a mirror, a vase, a candle, a clock,
  a pillow, a blanket, a phone, a computer, a screen, a keyboard, a speaker, a cable, a machine, a tool, a rope, a box,
  a bag, a backpack, a suitcase, a wallet, a bottle, a glass, a mug, a plate, a bowl, a pan, a knife, a shirt, a dress,
  a jacket, a sweater, a skirt, a hat, a scarf, a shoe, a boot, a sandal, a ring, a necklace, a wristwatch, a ball,
  a stick, a toy, a doll, a balloon, a kite, a gift, a book, a pen, a map, a chart, a document, a receipt, a menu,
  a poster, a logo, a guitar, a drum, a microphone, a tree, a flower, a plant, a leaf, a rock, a log, a fire, a meal,
  a cake, a sandwich, a salad, a soup, a loaf of bread, a piece of fruit, a vegetable, an ice cream, a drink,
  a cup of coffee, a sunset, a rainbow, a cloud, a waterfall, a skyline, a landscape, a pattern
motions: >-
  standing, sitting, lying down, walking, running, jumping, jumping in the air, climbing, swimming, playing, sleeping,
  eating, drinking, resting, flying, splashing, digging, rolling, fighting, racing, looking at the camera, looking up,
  looking away, chasing something, catching a ball, carrying something, playing with a toy, playing together
activities: >-
  smiling, laughing, crying, shouting, talking, waving, pointing, waiting, hugging, kissing, holding hands,
  posing for a picture, taking a photo, talking on the phone, reading, writing, painting, working, using a laptop,
  cooking, cleaning, shopping, gardening, fixing something, dancing, singing, playing an instrument, giving a speech,
  performing, cheering, marching, protesting, celebrating, praying, smoking, exercising, stretching, lifting weights,
  riding a bike, riding a horse, riding a motorcycle, driving, rowing, sailing, fishing, surfing, diving, skiing,
  snowboarding, sledding, skating, skateboarding, doing a trick, hiking, camping, climbing a rock, playing soccer,
  playing football, playing basketball, playing baseball, playing tennis, playing golf, playing hockey, wrestling,
  kicking a ball, throwing something, swinging, going down a slide, hanging upside down, leaning on a wall, kneeling,
  falling, holding a baby, holding a sign, holding a drink, holding an umbrella, walking a dog, crossing the street,
  pushing a cart, blowing bubbles, opening a present, making a face, watching something
locations: >-
  indoors, outdoors, at home, in a kitchen, in a living room, in a bedroom, in a bathroom, in an office, in a classroom,
  in a shop, in a restaurant, in a bar, in a museum, in a hospital, in a factory, in a gym, in a car, on a train,
  at an airport, at a station, at a market, at a party, at a wedding, at a concert, at a festival, in a parade,
  in a stadium, on a stage, on a court, on a track, on a ramp, at a playground, in a park, in a garden, in a yard,
  on a farm, at the zoo, in a city, in a village, on a street, on a sidewalk, on a road, on a dirt path,
  in a parking lot, on a bridge, on a roof, on the stairs, in front of a building, next to a wall, by a fence,
  by a window, under a tree, on the grass, in a field, in a forest, on a hill, in the mountains, on a cliff,
  on the rocks, in a desert, in the sand, in the mud, in the snow, on the ice, on a beach, in the sea, on a wave,
  by a lake, in a river, in the water, in a pool, underwater, on a boat, on a dock, in the sky, in the rain, in the fog,
  in the sun, at sunset, at night, in autumn, in a crowd, on a table, on a plate, on a shelf, on a bed, on a couch,
  on a bench, on the floor, on a white background, on a dark background
colors: >-
  black, white, brown, grey, red, orange, yellow, green, blue, purple, pink, beige, golden, silver, black and white,
  brown and white, spotted, striped, colorful
attributes: >-
  wooden, metal, plastic, leather, glass, stone, cotton, floral, shiny, old, new, vintage, modern, broken, empty, small,
  large, round, long
garments: shirt, jacket, dress, hat, shorts
outfits: >-
  in jeans, in a suit, in a uniform, in a costume, in a swimsuit, in a coat, in pajamas, in a helmet, in a mask,
  in a scarf, in sunglasses, with glasses, with a backpack, with long hair, with curly hair, with tattoos, with no shirt
styles: >-
  a photo of, a picture of, a close-up of, a blurry photo of, a black and white photo of, an old photo of,
  a product photo of, an aerial view of, a side view of, a drawing of, a painting of, a cartoon of, an icon of,
  a model of, a screenshot of
stop_words: >-
  a, an, the, and, or, but, of, in, on, at, to, into, onto, with, without, by, for, from, as, is, are, was, were, be,
  being, has, have, it, its, his, her, their, he, she, they, him, them, this, that, these, those, there, who, which,
  while, some, each, other, another, up, down, out, off, over, through, near, next, around, along, very
# Synonym groups, separated by semicolons.
synonyms: >-
  man guy; men guys; woman lady; women ladies; child kid; children kids; baby infant; teenager teen; mother mom;
  father dad; photo picture image photograph; big large; small little tiny; huge enormous giant; fast quick;
  pretty beautiful; happy cheerful; dirty grimy; grey gray; blond blonde; colorful multicolored; shiny glossy;
  car automobile; bike bicycle; bikes bicycles; motorcycle motorbike; plane airplane aeroplane; truck lorry; taxi cab;
  street road; path trail; sidewalk pavement; shop store; house home; sofa couch; rug carpet; pillow cushion;
  closet wardrobe; fridge refrigerator; tv television; phone cellphone; cup mug; garbage trash rubbish; gift present;
  pants trousers; sweater pullover; sneakers trainers; jacket coat; handbag purse; backpack rucksack; glasses eyeglasses;
  sea ocean; shore coast; forest woods; stream creek; stone rock; stones rocks; puppy pup; rabbit bunny;
  jumping leaping; jumps leaps; running sprinting; runs sprints; walking strolling; walks strolls; throwing tossing;
  throws tosses; talking chatting; talks chats; smiling grinning; smiles grins; shouting yelling; sleeping napping;
  holding gripping; looking gazing; looks gazes; sitting seated; near beside; under beneath; outside outdoors;
  inside indoors; several some
